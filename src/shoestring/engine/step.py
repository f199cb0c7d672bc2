"""The one training step: a stage at a time, with every micro-batch through a stage before the next."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch
from shoestring.engine.stopwatch import Stopwatch
from shoestring.engine.updater import Updater
from shoestring.kernels.arithmetic import ARITHMETICS
from shoestring.kernels.buffers import POOL, widened
from shoestring.kernels.device import here
from shoestring.kernels.update import square_sum
from shoestring.models.stage import Context, Model, Stage
from shoestring.nn.layers import Tape
from shoestring.nn.weights import WeightCache
from shoestring.optim.rule import Update
from shoestring.planning.plan import Job, Plan, hidden_states_name, input_name, lesson_name
from shoestring.store.disk import Part
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec

# In float16, gradients are computed times a scale, lest they round to zero. It is halved when they overflow.
_FIRST_SCALE, _GREATEST_SCALE, _SCALE_PATIENCE = 2.0**16, 2.0**24, 200


class Outcome(NamedTuple):
    loss: float
    grad_norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Micro(NamedTuple):
    number: int
    ids_T: Tensor
    targets_T: Tensor
    context: Context


class Passes:
    """Runs a model whose weights are in a store. `check` is called often, and may raise to abandon the work."""

    def __init__(
        self, model: Model, seq: int, store: Store, plan: Plan, check: Callable[[], None] = lambda: None
    ) -> None:
        self.model, self.seq, self.store, self.weight_cache, self.check = (
            model,
            seq,
            store,
            WeightCache(store, lambda: self.check()),
            check,
        )
        self.stopwatch = Stopwatch(lambda: store.disk.wait_s)
        self._stages = model.stages
        self._first, self._head = model.lead, len(self._stages) - 1
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        POOL.set_limit(sum(plan.pooled.values()))
        self.weight_cache.keeps_derived = plan.keeps_packed
        self.store.place(plan.on_disk, plan.window, plan.pinned)

    def _split(self, batch: Batch) -> list[Micro]:
        parts = (map(torch.from_numpy, packed) for packed in batch.packed(self.plan.micro_batch * self.seq))
        dtype = ARITHMETICS[self.model.precision].dtype
        return [
            Micro(number, ids, here(targets), Context(self.weight_cache, positions, self.seq, dtype=dtype))
            for number, (ids, targets, positions) in enumerate(parts)
        ]

    def _reads(self, index: int) -> list[Part]:
        """What a stage's turn will read from the store."""
        return [(weight.spec, rows) for weight in self._stages[index].weights for rows in weight.spec.tiles]

    def _prepare(self, stage: Stage) -> None:
        """Called before a stage's weights are used."""

    @contextlib.contextmanager
    def _turn(self, index: int, following: range) -> Iterator[Stage]:
        if self.plan.on_disk:
            self.store.expect(part for i in (index, *following[:4]) for part in self._reads(i))
        self.weight_cache.hold = self.plan.held[index]
        self._prepare(self._stages[index])
        yield self._stages[index]
        self.weight_cache.release()

    def _each(self, micros: list[Micro]) -> Iterator[Micro]:
        for micro in micros:
            self.check()
            self.store.disk.advance()
            yield micro

    def _input(self, index: int, micro: Micro) -> Tensor:
        return self.store.take(hidden_states_name(micro.number)) if index not in (0, self._first) else micro.ids_T

    @torch.no_grad()
    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        """The summed loss of the batch's supervised tokens, by the model as shipped or as it acts in that step."""
        micros, self.weight_cache.step = self._split(batch), step
        self._run(range(self._first, self._head), micros, hidden_states_name)
        with self._turn(self._head, range(0)):
            head = self.model.head
            return sum(head.loss(self._input(self._head, m), m.targets_T, m.context) for m in self._each(micros))

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        """At its supervised tokens, all at once, and by this process alone: so for few labels or few tokens."""
        micros, self.weight_cache.step = Passes._split(self, batch), None
        self._run(range(self._first, self._head), micros, hidden_states_name)
        with self._turn(self._head, range(0)) as head:
            return torch.cat(
                [head(self._input(self._head, m)[m.targets_T >= 0], m.context).cpu() for m in self._each(micros)]
            )

    @torch.no_grad()
    def _run(self, indices: range, micros: list[Micro], output_name: Callable[[int], str]) -> None:
        """Stages that keep nothing for a backward pass."""
        for index in indices:
            name = output_name if index == indices[-1] else hidden_states_name
            with self._turn(index, range(index + 1, self._head + 1)) as stage:
                for micro in self._each(micros):
                    self.store.put(name(micro.number), stage(self._input(index, micro), micro.context))


class Engine(Passes):
    def __init__(self, job: Job, store: Store, plan: Plan, check: Callable[[], None] = lambda: None) -> None:
        super().__init__(job.model, job.seq, store, plan, check)
        self._updater, self._inputs = Updater(job, self.weight_cache), job.inputs
        self._own_batch, self.loss_scale = job.own_batch, _FIRST_SCALE if job.model.precision == "fp16" else 1.0

    def initialise(self, seed: int) -> None:
        """Those weights that the store does not have."""
        for weight in self.model.weights:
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
        self.weight_cache.step, first_scale = step, self.loss_scale
        while True:
            try:
                loss = self._passes(batch)
            except BaseException:
                self.weight_cache.discard()
                self.store.delete_activations()
                self.loss_scale = first_scale
                raise
            outcome = self._outcome(loss * (1 / len(batch.targets)), self.weight_cache.take_gradient_norm())
            if outcome.is_finite:
                return outcome
            if self.loss_scale == 1 or not math.isfinite(outcome.loss):  # the scale is not to blame
                self.loss_scale = first_scale
                return outcome
            self.loss_scale /= 2

    def _passes(self, batch: Batch) -> float:
        """Return the summed loss."""
        micros, tapes = self._split(batch), dict[tuple[int, int], Tape]()
        with torch.enable_grad():
            with self.stopwatch.timing("forward"):
                self._forward(micros, tapes)
            with self.stopwatch.timing("head"):
                loss = self._learn(micros, self.loss_scale / len(batch.targets))
            with self.stopwatch.timing("backward"):
                self._backward(micros, tapes)
        return loss

    def _left(self, index: int) -> None:
        """Called when the backward pass has left a stage."""

    def _outcome(self, loss: float, norm: float) -> Outcome:
        return Outcome(loss, norm / self.loss_scale)

    def flush(self) -> None:
        """Finish the last step's update, so that the store holds one consistent state."""
        for index in range(len(self._stages)) if self._updater.pending else ():
            with self._turn(index, range(index + 1, len(self._stages))):
                pass

    def _prepare(self, stage: Stage) -> None:
        with self.stopwatch.timing("update"):
            self._updater.apply(stage.weights)

    def _reads(self, index: int) -> list[Part]:
        parts: list[Part] = []
        for weight in self._stages[index].weights:
            pending = weight in self._updater.pending
            parts += self._updater.reads(weight) if pending else ((weight.spec, rows) for rows in weight.spec.tiles)
        # Only the backward pass finds a stage's inputs in the store.
        names = (input_name(index, number) for number in range(-(-self._own_batch // self.plan.micro_batch)))
        return parts + [(spec, spec.rows) for name in names if (spec := self.store.specs.get(name))]

    def _forward(self, micros: list[Micro], tapes: dict[tuple[int, int], Tape]) -> None:
        self._run(range(self._first), micros, lesson_name)
        for index in range(self._first, self._head):
            recomputed, has_input = index < self.plan.recomputed, index > self._first
            with (
                self._turn(index, range(index + 1, self._head + 1)) as stage,
                torch.set_grad_enabled(not recomputed),
            ):
                for micro in self._each(micros):
                    x = self._input(index, micro)
                    kept, x, lost = self._inputs.split(x) if has_input else (x, x, None)
                    if recomputed and has_input:
                        self.store.put(input_name(index, micro.number), kept)
                    y = stage(x := _leaf(x), micro.context)
                    if not recomputed:
                        tapes[index, micro.number] = Tape(x, y)
                    # What the codec lost goes round the stage, so that the residual stream stays exact.
                    self.store.put(
                        hidden_states_name(micro.number), y.detach() if lost is None else y.detach().add_(lost)
                    )
                    del x, y, kept, lost

    def _learn(self, micros: list[Micro], scale: float) -> float:
        total = 0.0
        with self._turn(self._head, range(self._head - 1, self._first - 1, -1)):
            for micro in self._each(micros):
                context = replace(
                    micro.context, teacher_hidden_TD=self.store.take(lesson_name(micro.number)) if self._first else None
                )
                loss, dx = self.model.head.learn(self._input(self._head, micro), micro.targets_T, context, scale)
                self.store.put(hidden_states_name(micro.number), dx)
                total += loss
                del dx, context
        self._left(self._head)
        return total

    def _backward(self, micros: list[Micro], tapes: dict[tuple[int, int], Tape]) -> None:
        for index in reversed(range(self._first, self._head)):
            with self._turn(index, range(index - 1, self._first - 1, -1)):
                for micro in self._each(micros):
                    tape = tapes.pop((index, micro.number), None) or self._recompute(index, micro)
                    dx = tape.backward(self.store.take(hidden_states_name(micro.number)))
                    if dx is not None:
                        self.store.put(hidden_states_name(micro.number), dx)
                    del tape, dx
            self._left(index)

    def _recompute(self, index: int, micro: Micro) -> Tape:
        name, width = input_name(index, micro.number), self.model.width
        x = _leaf(self._inputs.restore(self.store.take(name), width) if index > self._first else micro.ids_T)
        with self.weight_cache.recompute():
            return Tape(x, self._stages[index](x, micro.context))


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.is_floating_point())
