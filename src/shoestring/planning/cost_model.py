"""The memory, disk traffic and time of a step, for any way of running it.

Everything that could live on disk stands in one list, the most worth keeping first. A placement is how
many of them stay in RAM. Shapes: S = stages, P = placements.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shoestring.kernels.optimizer.fp8 import FLOAT8
from shoestring.planning.plan import Job, Plan, auxiliary_name, hidden_states_name, input_name
from shoestring.store.disk import family
from shoestring.store.tensor_files import TILE_BYTES


@dataclass(frozen=True)
class Rates:
    """Work per second. The defaults, of an ordinary laptop, only rank plans; estimates use measured ones."""

    forward: float = 150e9  # flops of the blocks' linears
    backward: float = 75e9  # the same flops, for both of their gradients
    floats: float = 150e9  # flops of other dense products
    attention: float = 200e9
    stream: float = 12e9  # bytes through RAM
    disk: float = 600e6  # bytes read or written
    turn_s: float = 1.5e-3  # Python's share of one micro-batch in one stage


GPU_RATES = Rates(20e12, 10e12, 20e12, 20e12, 300e9, 8e9, 1e-3)  # its "disk" is the bus to RAM
_WIDENING_COST = 8  # a ggml weight takes as long to widen as so many bytes take through RAM
STAGING_BYTES = 16 * TILE_BYTES  # of RAM, for tiles between a GPU and the disk


class Choice(NamedTuple):
    recomputed: int
    hold_limit: int  # bytes; a stage with more weights than this is not held
    window: int
    depth_first: bool = False


class _Item(NamedTuple):
    purpose: str
    name: str
    size: int
    stages: tuple[int, ...]


# How often an item on disk moves in each stage that uses it: read and written forward, then backward.
_FIRST_USE = {
    "carry": (1, 1, 1, 1),
    "weights": (1, 1, 1, 0),
    "optimizer state": (1, 1, 0, 0),
    "gradients": (1, 0, 0, 1),
    "stage inputs": (0, 1, 1, 0),
    "frozen": (1, 0, 1, 0),
}
_LATER_USE = {"carry": (1, 1, 1, 1), "weights": (1, 0, 0, 0), "frozen": (1, 0, 0, 0), "gradients": (0, 0, 1, 1)}
_POOLED_AS = {"frozen": "weights", "carry": "activations", "stage inputs": "activations"}


class CostModel:
    def __init__(self, job: Job, micro_batch: int) -> None:
        self.job = job
        self.micro_batch = micro_batch
        stages = job.stage_weights
        self._costs = [stage.cost(micro_batch, job.seq) for stage in job.stages[:-1]]
        self._costs.append(job.head_cost(micro_batch))
        self._widened_S = np.array([cost.cached for cost in self._costs]) * job.model.is_packed
        self._learns_S = np.arange(len(stages)) >= job.first_trained
        for index, cost in enumerate(self._costs[: job.first_trained]):
            self._costs[index] = replace(
                cost, kept=0, outside=0, work=cost.kept - cost.outside + cost.work, cached=cost.cached // 2
            )
        self._turns = max(1.0, job.own_batch / micro_batch)
        self._filled_turns = (
            self._computed_tokens() / (micro_batch * job.seq) if job.shared_prefix else self._turns * job.fill
        )
        self._items = self._list_items()
        self._work_S = self._list_work()
        self._working: dict[tuple[int, int], np.ndarray] = {}
        self._kept_S = np.array([cost.kept for cost in self._costs])
        self.weight_bytes_S = np.array([sum(weight.spec.nbytes for weight in weights) for weights in stages])
        self._tile_S = np.array([max((w.spec.tile_bytes for w in weights), default=0) for weights in stages])
        self._resident_P = np.cumsum([0, *(item.size for item in self._items)])
        # Weights, gradients and the four kinds of traffic of each stage, summed over the items from p on.
        table = np.zeros((6, len(stages), len(self._items) + 1), np.int64)
        for index, item in enumerate(self._items):
            for stage in item.stages:
                uses = (_FIRST_USE if stage == item.stages[0] else _LATER_USE)[item.purpose]
                uses = uses if self._learns_S[stage] else (*uses[:2], 0, 0)
                row = (item.purpose in ("weights", "frozen"), item.purpose == "gradients", *uses)
                table[:, stage, index] = np.array(row) * item.size
        self._from_SP = table[:, :, ::-1].cumsum(axis=2)[:, :, ::-1]
        self._update_S, self._rule_work_S = np.array([self._update_bytes(index) for index in range(len(stages))]).T
        # Vectors are too small to be worth a file.
        specs = [spec for w in job.weights for spec in (w.spec, w.gradient, *job.state(w))]
        self._vector_bytes = sum(spec.nbytes for spec in specs if len(spec.shape) == 1)
        self._coding_S = np.array([self._coding_bytes(index) for index in range(len(stages))])

    def _computed_tokens(self) -> float:
        """In a step. Each micro-batch computes the shared prefix once."""
        job = self.job
        own = max(1.0, job.fill * job.seq - job.shared_prefix - job.spared_tokens)
        samples_in_each = max(1.0, (self.micro_batch * job.seq - job.shared_prefix) // own)
        return job.own_batch * own + math.ceil(job.own_batch / samples_in_each) * job.shared_prefix

    def _list_work(self) -> np.ndarray:
        rows = []
        seen = set()
        for weights, c in zip(self.job.stage_weights, self._costs, strict=True):
            own = [weight for weight in weights if weight not in seen and not weight.frozen]
            seen.update(own)
            own = [*filter(self.job.sharing.updates, own)]
            update = (
                sum(self.job.param_updaters[w].rule.flops(w.spec.shape) for w in own),
                4 * sum(math.prod(w.spec.shape) for w in own),
            )
            runner = (
                c.linear_flops,
                c.out_proj_flops,
                c.float_flops,
                c.attention_flops,
                c.row_bytes,
                c.derived + c.cached // 2,
            )
            frozen = sum(w.spec.nbytes for w in weights if w.frozen) / max(1, sum(w.spec.nbytes for w in weights))
            rows.append((*runner, *update, frozen))
        return np.array(rows, float).T

    def _list_items(self) -> list[_Item]:
        job = self.job
        head = len(job.stages) - 1
        users = defaultdict(list)
        ranks = {}
        for stage, weights in enumerate(job.stage_weights):
            for place, weight in enumerate(weights):
                if not weight.is_vector:  # too small to be worth a file
                    users[weight].append(stage)
                    ranks[weight] = (place, stage % 2, stage * 0.618034 % 1)
        spread = sorted(users, key=ranks.__getitem__)  # over the stages, so that each can hide its share of traffic
        trained = [weight for weight in spread if not weight.frozen]

        hidden_states = 4 * job.own_batch * job.seq * job.model.width
        auxiliary = 4 * job.own_batch * job.seq * job.objective.auxiliary_width
        items = [_Item("carry", hidden_states_name(0), max(hidden_states, auxiliary), tuple(range(head + 1)))]
        if auxiliary:
            items.append(_Item("stage inputs", auxiliary_name(0), auxiliary, (head,)))
        items += [_Item("weights", w.spec.name, w.spec.nbytes, tuple(users[w])) for w in trained]
        for weight in trained:
            matrices = (spec for spec in job.state(weight) if len(spec.shape) > 1)
            items += [_Item("optimizer state", spec.name, spec.nbytes, (users[weight][0],)) for spec in matrices]
        items += [_Item("gradients", w.gradient.name, w.gradient.nbytes, tuple(users[w])) for w in trained]
        items += [_Item("frozen", w.spec.name, w.spec.nbytes, tuple(users[w])) for w in spread if w.frozen]
        for stage in range(1, head):
            is_stored = stage > job.first_own and stage >= job.first_trained
            size = int(hidden_states * job.inputs.size) if is_stored else 0
            items.append(_Item("stage inputs", input_name(stage, 0), size, (stage,)))
        return items

    def _update_bytes(self, stage: int) -> tuple[int, int]:
        """The most that one part of an update reads, and that its rule needs beside."""
        param_updaters = [self.job.param_updaters[w] for w in self.job.stage_weights[stage] if not w.frozen]
        return max((p.read_bytes for p in param_updaters), default=0), max(
            (p.work_bytes for p in param_updaters), default=0
        )

    def _coding_bytes(self, stage: int) -> int:
        """The float32 copies of a narrow tile and of its gradient, and what coding the stage's input takes.

        The gradients of 8-bit weights are summed in 16 bits.
        """
        specs = [weight.spec for weight in self.job.stage_weights[stage]]
        tiles = max((4 * spec.tile_bytes for spec in specs if spec.dtype.itemsize == 2), default=0)
        if latent := [spec for spec in specs if spec.dtype == FLOAT8]:
            tiles = 8 * max(spec.tile_bytes for spec in latent) + 2 * sum(spec.nbytes for spec in latent)
        return tiles + int(self.job.inputs.work * 4 * self.micro_batch * self.job.seq * self.job.model.width)

    def count(self, recomputed: int) -> int:
        """How many items there are. A stage that is not replayed stores no input."""
        return len(self._items) - (len(self._costs) - 1 - max(recomputed, 1))

    def _kept(self, bytes_S: np.ndarray, choice: Choice) -> int:
        return int(bytes_S[choice.recomputed :].sum() * (1 if choice.depth_first else self._turns))

    def _activations(self, choice: Choice) -> int:
        return self._kept(self._kept_S, choice)

    def _working_P(self, choice: Choice) -> np.ndarray:
        """The most that any one stage needs during its turn."""
        if (key := (choice.recomputed, choice.hold_limit)) in self._working:
            return self._working[key]
        count = self.count(choice.recomputed)
        weights_SP, gradients_SP, reads_SP = self._from_SP[:3, :, : count + 1]  # inputs, cut off here, are in none
        held_S1 = (self.weight_bytes_S <= choice.hold_limit)[:, None]
        tile_S1 = self._tile_S[:, None]
        both_SP = weights_SP + gradients_SP
        passes_S = np.array(
            [c.work + c.derived + (c.kept - c.outside) * (s < choice.recomputed) for s, c in enumerate(self._costs)]
        )
        cached_S1 = np.array([[cost.cached] for cost in self._costs])
        passes_SP = np.where(held_S1, both_SP + cached_S1, np.minimum(both_SP, 3 * tile_S1))
        passes_SP += (passes_S + self._coding_S)[:, None]
        update_SP = held_S1 * weights_SP + np.minimum(reads_SP, self._update_S[:, None]) + self._rule_work_S[:, None]
        self._working[key] = np.maximum(passes_SP, update_SP).max(axis=0)
        return self._working[key]

    def pooled_P(self, choice: Choice) -> np.ndarray:
        """Peak bytes in tensors, for each placement."""
        working_P = self._working_P(choice)
        fixed = self._activations(choice) + self._vector_bytes + 2 * choice.window
        total_P: np.ndarray = self._resident_P[: len(working_P)] + working_P + fixed
        return total_P

    @property
    def unpooled(self) -> int:
        rules = (p.rule.unpooled_bytes(p.spec.shape) for p in self.job.param_updaters.values())
        batch = 64 * self.job.batch * self.job.seq
        return max(*(cost.unpooled for cost in self._costs), *rules) + batch + self.job.sharing.work_bytes

    def traffic(self, choice: Choice, resident: int) -> np.ndarray:
        """[4, S]: bytes read and written forward, then backward."""
        weights_S, gradients_S, *traffic = (
            self._from_SP[:, :, resident] - self._from_SP[:, :, self.count(choice.recomputed)]
        )
        linear, out_proj, floats = self._work_S[:3]
        recompute_S = (np.arange(len(linear)) < choice.recomputed) * (linear - out_proj) / np.maximum(linear, 1)
        uses_S = np.ceil(self._filled_turns) * np.array([cost.uses for cost in self._costs])
        backward_S = (
            uses_S * (recompute_S + (linear + floats > 0)) * self._learns_S
        )  # a look-up has no use for its table there
        sums_S = (uses_S - 1) * gradients_S
        unheld = [uses_S * weights_S, 0 * weights_S, (backward_S - 1) * weights_S + sums_S, sums_S]
        total: np.ndarray = np.array(traffic) + (self.weight_bytes_S > choice.hold_limit) * np.array(unheld)
        return total

    def _compute_s(self, choice: Choice, rates: Rates) -> tuple[np.ndarray, np.ndarray]:
        """Each stage's seconds on the cores: in the forward pass, with its update, and in the backward pass."""
        linear, out_proj, floats, attention, rows, derived, rule_flops, updated, frozen = self._work_S
        between = self.job.fill * attention / rates.attention + rows / rates.stream
        forward = linear / rates.forward + floats / rates.floats + between
        backward = (linear / rates.backward + 2 * floats / rates.floats) * (1 - frozen / 2) + 2 * between
        is_recomputed_S = np.arange(len(linear)) < choice.recomputed
        backward += is_recomputed_S * (forward - out_proj / rates.forward)
        # However full a micro-batch is, it costs Python's share, and its products read their weights once.
        micro_batches = math.ceil(self._filled_turns)
        python_s = micro_batches * rates.turn_s
        turns = self._filled_turns + micro_batches * 32 / (self.micro_batch * self.job.seq)
        once = (self.weight_bytes_S + 3 * derived) / rates.stream
        update = rule_flops / rates.floats + 7 * updated / rates.stream
        widening, widening_again = self._widening_s(choice, rates)
        return (
            turns * forward + python_s + update + once * (derived > 0) + widening,
            (turns * backward + (2 + is_recomputed_S) * python_s + once + widening_again) * self._learns_S,
        )

    def _widening_s(self, choice: Choice, rates: Rates) -> tuple[np.ndarray, np.ndarray]:
        """For turning a stage's ggml rows into 8 bits, in each pass: once if it is held, and else at every use."""
        linear, out_proj = self._work_S[:2]
        is_held_S = self.weight_bytes_S <= choice.hold_limit
        turns = math.ceil(self._filled_turns)
        once_S = _WIDENING_COST * self._widened_S / rates.stream
        forward_S = once_S * np.where(is_held_S & (not choice.depth_first), 1, turns)
        recomputed_S = (np.arange(len(linear)) < choice.recomputed) * (linear - out_proj) / np.maximum(linear, 1)
        return forward_S, forward_S * np.where(is_held_S, 1, 1 + recomputed_S)

    def step_s(self, choice: Choice, resident: int, rates: Rates, *, wear: float = 0.0) -> float:
        """The disk works beside the cores for as long as the window lasts. `wear` charges for it even then."""
        total = 0.0
        traffic = self.traffic(choice, resident).reshape(2, 2, -1)
        for compute_S, moved_2S in zip(self._compute_s(choice, rates), traffic, strict=True):
            disk_s = moved_2S.sum() / rates.disk
            hidden_s = min(compute_S.sum(), np.minimum(moved_2S, choice.window).sum() / rates.disk)
            checksum_s = 2 * hidden_s * rates.disk / rates.stream  # and system calls, which the cores cannot hide
            total += compute_S.sum() + checksum_s + (1 + wear) * disk_s - hidden_s
        return float(total)

    def plan(self, choice: Choice, resident: int, baseline_rss: int, host_bytes: int | None = None) -> Plan:
        """With `host_bytes`, the resident items are on a GPU, and RAM has that many bytes for the others."""
        pooled = dict.fromkeys(("weights", "optimizer state", "gradients", "activations"), 0)
        for item in self._items[:resident]:
            pooled[_POOLED_AS.get(item.purpose, item.purpose)] += item.size
        pooled["weights"] += self._vector_bytes
        pooled["activations"] += self._activations(choice)
        pooled["one stage at work"] = int(self._working_P(choice)[resident])
        pooled["disk buffers"] = 2 * choice.window
        away = self._items[resident : self.count(choice.recomputed)]
        pinned = list[_Item]()
        on_device = dict[str, int]()
        unpooled = baseline_rss + self.unpooled
        if host_bytes is not None:
            used = np.cumsum([STAGING_BYTES, *(1 << (item.size - 1).bit_length() for item in away)])  # as torch rounds
            count = int((used[1:] <= host_bytes).sum())
            pinned = away[:count]
            away = away[count:]
            on_device = pooled | {"disk buffers": 0, "torch's own": self.unpooled}
            pooled = {"pinned tensors": int(used[count]) - STAGING_BYTES, "disk buffers": STAGING_BYTES}
            unpooled = baseline_rss
            choice = choice._replace(window=min(choice.window, STAGING_BYTES // 4))
        written = [item.size for item in away if item.purpose != "frozen"]
        return Plan(
            self.micro_batch,
            choice.recomputed,
            held=tuple(bool(size <= choice.hold_limit) for size in self.weight_bytes_S),
            on_disk=frozenset(family(item.name) for item in away),
            window=choice.window,
            pooled=pooled,
            unpooled=unpooled,
            scratch_bytes=sum(written) + max(written, default=0),
            written_bytes=int(self.traffic(choice, resident)[1::2].sum()) * bool(away),
            pinned=frozenset(family(item.name) for item in pinned),
            on_device=on_device,
            depth_first=choice.depth_first,
            outside_pool=0 if on_device else self._kept(np.array([cost.outside for cost in self._costs]), choice),
        )
