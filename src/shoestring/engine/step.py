"""The one training step: the forward pass, the objective, the backward pass and the update."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.data.sampling.batches import DATA, ROW, Batch
from shoestring.engine.frozen_outputs import FrozenOutputs
from shoestring.engine.runner import MicroBatch, ModelRunner
from shoestring.engine.updater import Updater
from shoestring.kernels.buffers import POOL, empty
from shoestring.kernels.optimizer.fp8 import widened
from shoestring.kernels.optimizer.update import square_sum
from shoestring.models.load_balancing import Balance
from shoestring.models.stage import Stage
from shoestring.nn.layers import Tape
from shoestring.objectives.objective import HeadInput
from shoestring.optim.rule import Update
from shoestring.planning.plan import FROZEN_OUTPUTS, Job, Plan, auxiliary_name, hidden_states_name, input_name
from shoestring.randomness import derive_seed
from shoestring.store.disk import Part
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec

# In float16, gradients are computed times a scale, lest they round to zero. It is halved when they overflow.
_FIRST_SCALE = 2.0**16
_GREATEST_SCALE = 2.0**24
_SCALE_PATIENCE = 200

Tapes = dict[tuple[int, int], Tape]  # by stage and micro-batch


class Outcome(NamedTuple):
    loss: float
    grad_norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Engine(ModelRunner):
    def __init__(self, job: Job, store: Store, plan: Plan, check: Callable[[], None] = lambda: None) -> None:
        super().__init__(job.model, job.seq, store, plan, check, job.objective)
        self.job = job
        self.loss_scale = _FIRST_SCALE if job.model.precision == "fp16" else 1.0
        self.measures: dict[str, float] = {}  # the objective's, of the last gradients
        self._losses = job.losses
        self._whole_batch = Batch()  # of all processes, for an objective that needs it
        self._updater = Updater(job, self.weight_cache)
        self._frozen = range(job.first_own, job.first_trained)
        self._trained = range(job.first_trained, self._head)

    def follow(self, plan: Plan) -> None:
        self._frozen_outputs: FrozenOutputs | None = None  # the old ones go before anything else moves
        super().follow(plan)
        if FROZEN_OUTPUTS in plan.pooled:
            self._frozen_outputs = FrozenOutputs(plan.pooled[FROZEN_OUTPUTS], self.model.width)

    def initialise(self, seed: int) -> None:
        """Those weights that the store does not have."""
        for weight in self.job.weights:
            self.check()
            if weight.spec not in self.store:
                weight.initialise(self.store, seed)

    def step(self, batch: Batch, *, count: int, lr: float, decay: float, clip: float) -> Outcome:
        """Take update number `count`. If this raises, or the outcome is not finite, it is as if never begun."""
        if (outcome := self.gradients(batch, count)).is_finite:
            self.update(outcome, count=count, lr=lr, decay=decay, clip=clip)
        return outcome

    def update(self, outcome: Outcome, *, count: int, lr: float, decay: float, clip: float) -> None:
        """Apply the gradients that gave this outcome."""
        factor = min(1.0, clip / (outcome.grad_norm + 1e-6)) if clip else 1.0
        self._updater.begin(Update(count, lr, decay, factor / self.loss_scale))
        if self.model.precision == "fp16" and count % _SCALE_PATIENCE == 0:
            self.loss_scale = min(2 * self.loss_scale, _GREATEST_SCALE)
        # On disk, its traffic hides behind the next forward pass. On a GPU that pass may fail, and must be repeatable.
        if not self.plan.on_disk or self.plan.on_device:
            self.flush()

    def for_saving(self, spec: Spec, rows: range) -> Tensor:
        return self.store.read_in_place(spec, rows).cpu()

    def has_finite_weights(self) -> bool:
        self.flush()
        tiles = (self.store.read(w.spec, rows) for w in self.model.trained for rows in w.spec.tiles)
        return all(math.isfinite(square_sum(widened(tile))) for tile in tiles)

    def gradients(self, batch: Batch, step: int | None = None) -> Outcome:
        """Put the gradient of the mean loss in the store. The weights stay as they are until `update`."""
        sources = dict.fromkeys(sample.source for sample in batch)
        counts = {source: self._losses[source].objective.count_terms(batch.of_source(source)) for source in sources}
        divisors = dict.fromkeys(self.objective.measure_names, counts[DATA])
        divisors |= {f"{source}_loss": count for source, count in counts.items() if source != DATA}
        if self.objective.needs_whole_batch:
            batch = self._whole_batch = Batch(sample.with_extras(**{ROW: row}) for row, sample in enumerate(batch))
        own_batch = self._own_share(batch)
        first_scale = self.loss_scale
        self.weight_cache.step = step
        while True:
            self.measures = dict.fromkeys(divisors, 0.0)
            try:
                loss = self._forward_and_backward(own_batch, counts)
            except BaseException:
                self.weight_cache.discard()
                self.store.delete_activations()
                self.loss_scale = first_scale
                raise
            self.measures = {name: total / divisors[name] for name, total in self.measures.items()}
            outcome = self._outcome(loss * (1 / counts[DATA]), self.weight_cache.take_gradient_norm())
            if outcome.is_finite:
                return outcome
            if self.loss_scale == 1 or not math.isfinite(outcome.loss):  # the scale is not to blame
                self.loss_scale = first_scale
                return outcome
            self.loss_scale /= 2

    def _in_step(self, micro: MicroBatch, balance: Balance | None) -> MicroBatch:
        seeds_T = None
        if self.model.has_dropout:
            seed = derive_seed(self.job.seed, "dropout", self.weight_cache.step)
            seeds_T = torch.from_numpy(micro.packed.dropout_seeds(seed))
        return micro._replace(context=replace(micro.context, dropout_seeds_T=seeds_T, balance=balance))

    def _forward_and_backward(self, batch: Batch, counts: Mapping[str, int]) -> float:
        """Return the data's summed loss. The gradient is that of each source's mean, times its weight."""
        scales = {source: self.loss_scale * self._losses[source].weight / count for source, count in counts.items()}
        balance = self.model.balancing.begin(self.loss_scale) if self.model.balancing else None
        micro_batches = [self._in_step(micro, balance) for micro in self._split(batch)]
        waves = [[micro] for micro in micro_batches] if self.plan.depth_first and micro_batches else [micro_batches]
        loss = 0.0
        for wave in waves:
            POOL.next_batch()
            left = self._left if wave is waves[-1] else lambda _: None
            with torch.enable_grad():
                with self.stopwatch.timing("forward"):
                    tapes = self._forward(wave)
                with self.stopwatch.timing("head"):
                    loss += self._run_head(wave, scales)
                    left(self._head)
                with self.stopwatch.timing("backward"):
                    for index in reversed(self._trained):
                        self._backward(index, wave, tapes)
                        left(index)
        return loss + counts[DATA] * balance.loss if balance else loss

    def _left(self, index: int) -> None:
        """Called when the last micro-batch's backward pass has left a stage."""

    def _outcome(self, loss: float, norm: float) -> Outcome:
        return Outcome(loss, norm / self.loss_scale)

    def flush(self) -> None:
        """Finish the last step's update, so that the store holds one consistent state."""
        for index in range(len(self.stages)) if self._updater.pending else ():
            with self._turn(index, range(index + 1, len(self.stages))):
                pass

    def _prepare(self, stage: Stage) -> None:
        if self._updater.pending:  # timing it waits for a GPU
            with self.stopwatch.timing("update"):
                self._updater.apply(stage.weights)

    def _reads(self, index: int) -> list[Part]:
        parts: list[Part] = []
        for weight in self._weights(index):
            pending = weight in self._updater.pending
            parts += self._updater.reads(weight) if pending else ((weight.spec, rows) for rows in weight.spec.tiles)
        # Only the backward pass finds a stage's inputs in the store.
        names = (input_name(index, number) for number in range(-(-self.job.own_batch // self.plan.micro_batch)))
        return parts + [(spec, spec.rows) for name in names if (spec := self.store.specs.get(name))]

    def _forward(self, micro_batches: list[MicroBatch]) -> Tapes:
        self._run(range(self.body.start), micro_batches, auxiliary_name)
        self._run_frozen(micro_batches)
        tapes: Tapes = {}
        for index in self._trained:
            is_recomputed = index < self.plan.recomputed
            with self._turn(index, range(index + 1, self._head + 1)), torch.set_grad_enabled(not is_recomputed):
                for micro in self._each(micro_batches):
                    self._forward_stage(index, micro, None if is_recomputed else tapes)
        return tapes

    def _run_frozen(self, micro_batches: list[MicroBatch]) -> None:
        kept = self._frozen_outputs
        if kept is None:
            self._run(self._frozen, micro_batches, hidden_states_name)
            return
        for micro in micro_batches:
            x_TD = kept.get(micro.packed)
            if x_TD is None:
                self._run(self._frozen, [micro], hidden_states_name)
                x_TD = self.store.take(hidden_states_name(micro.number))
                kept.put(micro.packed, x_TD)
            self.store.put(hidden_states_name(micro.number), x_TD)

    def _forward_stage(self, index: int, micro: MicroBatch, tapes: Tapes | None) -> None:
        """Without `tapes`, only the stage's input is kept, for recomputing."""
        x = self._input(index, micro)
        lost = None
        if index > self.body.start:
            kept, x, lost = self.job.inputs.split(x)
            if tapes is None:
                self.store.put(input_name(index, micro.number), kept)
        x = _leaf(x)
        y = self.stages[index](x, micro.context)
        if tapes is not None:
            tapes[index, micro.number] = Tape(x, y)
        # What the codec lost goes round the stage, so that the residual stream stays exact.
        self.store.put(hidden_states_name(micro.number), y.detach() if lost is None else y.detach().add_(lost))

    def _run_head(self, micro_batches: list[MicroBatch], scales: Mapping[str, float]) -> float:
        with self._turn(self._head, self._trained[::-1]):
            if self.objective.needs_whole_batch:
                self.objective.observe(self._whole_batch, self._gathered(self._own_outputs(micro_batches)))
            total = 0.0
            for micro in self._each(micro_batches):
                total += self._head_loss_and_grad(micro, scales)
        return total

    @torch.no_grad()
    def _own_outputs(self, micro_batches: list[MicroBatch]) -> Tensor:
        """A row for each sample of the whole batch. Those of other processes are zero."""
        head = self.model.head
        outputs_ND = torch.zeros(len(self._whole_batch), head.outputs)
        for micro in self._each(micro_batches):
            part = HeadInput(self._input(self._head, micro), micro.targets_T, micro.context, micro.packed)
            outputs_ND[part.rows] = self.objective.outputs(head, part).cpu()
            self.store.put(hidden_states_name(micro.number), part.hidden_states_TD)
        return outputs_ND

    def _gathered(self, outputs_ND: Tensor) -> Tensor:
        """With the rows of the other processes."""
        return outputs_ND

    def _head_loss_and_grad(self, micro: MicroBatch, scales: Mapping[str, float]) -> float:
        """Return the data's loss. That of another source is added to the measures."""
        auxiliary_TD = self.store.take(auxiliary_name(micro.number)) if self.objective.auxiliary_stages else None
        whole = HeadInput(
            self._input(self._head, micro), micro.targets_T, micro.context, micro.packed, auxiliary_TD, self.measures
        )
        losses = dict.fromkeys((sample.source for sample in micro.packed.samples), 0.0)
        dx_TD = empty(*whole.hidden_states_TD.shape) if len(losses) > 1 else None
        for source in losses:
            objective = self._losses[source].objective
            if dx_TD is None:
                losses[source], dx_TD = objective.loss_and_grad(self.model.head, whole, scales[source])
            else:
                rows_R, part = whole.of_source(source)
                losses[source], dx_TD[rows_R] = objective.loss_and_grad(self.model.head, part, scales[source])
        self._pass_back(self._head, micro, dx_TD)
        for source in losses.keys() - {DATA}:
            self.measures[f"{source}_loss"] += losses[source]
        return losses.get(DATA, 0.0)

    def _backward(self, index: int, micro_batches: list[MicroBatch], tapes: Tapes) -> None:
        with self._turn(index, range(index - 1, self._trained.start - 1, -1)):
            for micro in self._each(micro_batches):
                tape = tapes.pop((index, micro.number), None) or self._recompute(index, micro)
                self._pass_back(index, micro, tape.backward(self.store.take(hidden_states_name(micro.number))))
                del tape  # before the next is recomputed

    def _pass_back(self, index: int, micro: MicroBatch, dx_TD: Tensor | None) -> None:
        """Leave the gradient of a stage's input for the stage before, if that has a backward pass."""
        if index - 1 in self._trained:
            assert dx_TD is not None
            self.store.put(hidden_states_name(micro.number), dx_TD)

    def _recompute(self, index: int, micro: MicroBatch) -> Tape:
        x = micro.ids_T
        if index > self.body.start:
            x = self.job.inputs.restore(self.store.take(input_name(index, micro.number)), self.model.width)
        x = _leaf(x)
        with self.weight_cache.recompute():
            return Tape(x, self.stages[index](x, micro.context))


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.is_floating_point())
