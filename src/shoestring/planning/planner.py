"""Finds the fastest plan that fits a budget."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shoestring.kernels.device import HERE
from shoestring.models.stage import Model
from shoestring.nn.ternary import TernaryLinear
from shoestring.planning.cost_model import GPU_RATES, Choice, CostModel, Rates
from shoestring.planning.plan import FROZEN_OUTPUTS, Job, Plan
from shoestring.store.tensor_files import TILE_BYTES

_MICRO_TOKENS = 2048  # enough for the products to run at full speed
_EXPERTS_FACTOR = 4  # an expert gets only a few of the tokens
_WINDOWS = tuple(tiles * TILE_BYTES for tiles in (0, 1, 2, 4, 8, 16, 24))
_WEAR = 0.25  # a second of disk work counts this much even when hidden: it wears the drive


class Candidate(NamedTuple):
    cost_model: CostModel
    choice: Choice
    resident: int
    host_bytes: int | None = None  # for a GPU
    frozen_output_bytes: int = 0

    def step_s(self, rates: Rates, wear: float = 0.0) -> float:
        return self.cost_model.step_s(self.choice, self.resident, rates, wear=wear)

    def plan(self, baseline_rss: int) -> Plan:
        plan = self.cost_model.plan(self.choice, self.resident, baseline_rss, self.host_bytes)
        if self.frozen_output_bytes:
            return replace(plan, pooled={**plan.pooled, FROZEN_OUTPUTS: self.frozen_output_bytes})
        return plan


def _micro_batches(job: Job) -> Iterator[int]:
    """Even shares of the batch, from the size that is fastest when memory is plenty."""
    tokens = _MICRO_TOKENS + job.shared_prefix * job.model.is_packed
    tokens *= _EXPERTS_FACTOR if job.model.has_experts else 1
    turns = -(-job.own_batch // max(1, tokens * (1 if HERE.is_cpu else 8) // job.seq))
    enough = job.own_batch - (job.own_batch - 1) * job.shared_prefix // job.seq  # to hold all the batch's tokens
    while turns < job.own_batch:
        yield min(-(-job.own_batch // turns), enough)
        turns *= 2
    yield 1


def _choices(cost_model: CostModel, available: int) -> Iterator[Choice]:
    job = cost_model.job
    body = len(job.stages) - 1
    limits = sorted({0, *map(int, cost_model.weight_bytes_S)}, reverse=True)
    least = body if job.recomputes else job.first_trained
    # Adapters' gradients are small, so it costs next to nothing to come back to them for each micro-batch.
    depth_first = job.model.is_packed and HERE.is_cpu and not (job.model.balancing or job.objective.needs_whole_batch)
    in_ram = (Choice(recomputed, limits[0], 0, depth_first) for recomputed in range(least, body + 1))
    if best_in_ram := next((choice for choice in in_ram if cost_model.pooled_P(choice)[-1] <= available), None):
        yield best_in_ram
        if best_in_ram.recomputed == least:
            return
    recompute_counts = sorted(
        {max(least, round(body * (1 - kept))) for kept in (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1)}
    )
    yield from itertools.starmap(Choice, itertools.product(recompute_counts, limits, _WINDOWS))


def _fastest(cost_model: CostModel, available: int) -> tuple[float, Candidate] | None:
    best = None
    available = available - cost_model.unpooled
    for choice in _choices(cost_model, available):
        if (fitting := np.flatnonzero(cost_model.pooled_P(choice) <= available)).size:
            candidate = Candidate(cost_model, choice, int(fitting[-1]))
            seconds = candidate.step_s(Rates() if HERE.is_cpu else GPU_RATES, _WEAR)
            if best is None or seconds < best[0]:
                best = seconds, candidate
    return best


def fastest_within(job: Job, available: int, micro_batch: int | None) -> Candidate | None:
    """`available` is the budget less the process's floor. None if nothing fits."""
    best = None
    if available < min_tensor_bytes(job, micro_batch):
        return None
    for size in [min(micro_batch, job.own_batch)] if micro_batch else dict.fromkeys(_micro_batches(job)):
        found = _fastest(CostModel(job, size), available)
        # The micro-batch changes rounding, so a smaller one must be clearly faster.
        if found and (best is None or found[0] < 0.95 * best[0]):
            best = found
        if found and found[1].choice.recomputed == job.first_trained and not found[1].plan(0).on_disk:
            break
    if best is None:
        return None
    candidate = best[1]
    plan = candidate.plan(0)
    if job.frozen_output_bytes and not plan.on_disk and plan.peak_bytes + job.frozen_output_bytes <= available:
        return candidate._replace(frozen_output_bytes=job.frozen_output_bytes)
    return candidate


def min_tensor_bytes(job: Job, micro_batch: int | None) -> int:
    cost_model = CostModel(job, min(micro_batch or 1, job.own_batch))
    return int(cost_model.pooled_P(Choice(len(job.stages) - 1, 0, 0)).min()) + cost_model.unpooled


def plan_inference(model: Model, seq: int, limit: int, baseline_rss: int, *, windowed: bool = False) -> Plan:
    """For evaluating and generating: as many weights in RAM as fit. If none do, its peak is past the limit."""
    specs = sorted((weight.spec for weight in model.weights), key=lambda spec: spec.nbytes)
    linears = (part for stage in model.stages for part in stage.modules() if isinstance(part, TernaryLinear))
    packed = {matrix.spec for linear in linears for matrix in linear.matrices} - {w.spec for w in model.body[0].weights}
    buffers = {"disk buffers": 2 * max(spec.tile_bytes for spec in specs)}
    for sequences in (1 if windowed else max(1, _MICRO_TOKENS // seq), 1):
        costs = [stage.cost(sequences, seq) for stage in model.stages]
        unpooled = baseline_rss + max(cost.unpooled for cost in costs)
        pooled = {
            "KV cache": 0 if windowed else model.cache_bytes(seq),
            "one stage at work": max(cost.kept - cost.outside + cost.work + cost.derived for cost in costs),
        }
        size = sum(spec.nbytes for spec in specs if spec not in packed) + sum(cost.packed for cost in costs)
        whole = pooled | {"weights": size} | (buffers if packed else {})
        if unpooled + sum(whole.values()) <= limit:
            held = (not packed,) * len(costs)
            on_disk = frozenset(spec.name for spec in packed)
            return Plan(sequences, 0, held, on_disk, 0, whole, unpooled, keeps_packed=True)
    pooled |= buffers | {"weights": 0}
    while len(specs) > 1 and unpooled + sum(pooled.values()) + specs[0].nbytes <= limit:
        pooled["weights"] += specs.pop(0).nbytes
    return Plan(1, 0, (False,) * len(costs), frozenset(spec.name for spec in specs), 0, pooled, unpooled)
