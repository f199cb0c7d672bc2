"""Running a model forward: a stage at a time, with every micro-batch through a stage before the next."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch, PackedBatch, Sample
from shoestring.engine.stopwatch import Stopwatch
from shoestring.kernels.buffers import POOL
from shoestring.kernels.device import here
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.models.head import PoolingHead
from shoestring.models.stage import Context, Model, Stage
from shoestring.nn.weights import Weight, WeightCache
from shoestring.objectives.cross_entropy import CrossEntropy
from shoestring.objectives.objective import HeadInput, Objective
from shoestring.planning.plan import Plan, hidden_states_name
from shoestring.store.disk import Part
from shoestring.store.store import Store

_STAGES_READ_AHEAD = 4


class MicroBatch(NamedTuple):
    number: int
    ids_T: Tensor
    targets_T: Tensor
    context: Context
    packed: PackedBatch


class ModelRunner:
    """Runs a model whose weights are in a store. `check` is called often, and may raise to abandon the work."""

    def __init__(
        self,
        model: Model,
        seq: int,
        store: Store,
        plan: Plan,
        check: Callable[[], None] = lambda: None,
        objective: Objective | None = None,
    ) -> None:
        self.model = model
        self.seq = seq
        self.store = store
        self.check = check
        self.objective = objective or CrossEntropy()
        self.weight_cache = WeightCache(store, lambda: self.check())
        self.stopwatch = Stopwatch(lambda: store.disk.wait_s)
        self.stages = [*self.objective.auxiliary_stages, *model.stages]
        self._head = len(self.stages) - 1
        self.body = range(len(self.objective.auxiliary_stages), self._head)  # the numbers of the model's own stages
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        POOL.set_limit(plan.pool_bytes)
        self.weight_cache.keeps_derived = plan.keeps_packed
        self.store.place(plan.on_disk, plan.window, plan.pinned)

    def _own_share(self, batch: Batch) -> Batch:
        """The samples that this process takes."""
        return batch

    def _split(self, batch: Batch) -> list[MicroBatch]:
        dtype = ARITHMETICS[self.model.precision].dtype
        group_size = self.objective.group_size
        parts = batch.packed(
            self.plan.micro_batch * self.seq,
            most_samples=self.plan.micro_batch * group_size if any(stage.pads for stage in self.stages) else None,
            group_size=group_size,
            share_prefixes=self.model.shares_prefixes and all(stage.shares_prefixes for stage in self.stages),
        )
        micro_batches = []
        for number, packed in enumerate(parts):
            ids_T = torch.from_numpy(packed.ids_T)
            positions_T = torch.from_numpy(packed.positions_T)
            types_T = None if (types := packed.token_types()) is None else torch.from_numpy(types)
            context = Context(self.weight_cache, positions_T, self.seq, dtype=dtype, ids_T=ids_T, token_types_T=types_T)
            micro_batches.append(MicroBatch(number, ids_T, here(torch.from_numpy(packed.targets_T)), context, packed))
        return micro_batches

    def _weights(self, index: int) -> Sequence[Weight]:
        """Those that a stage's turn uses."""
        own = self.stages[index].weights
        return [*own, *self.objective.head_weights] if index == self._head else own

    def _reads(self, index: int) -> list[Part]:
        """What a stage's turn will read from the store."""
        return [(weight.spec, rows) for weight in self._weights(index) for rows in weight.spec.tiles]

    def _prepare(self, stage: Stage) -> None:
        """Called before a stage's weights are used."""

    @contextlib.contextmanager
    def _turn(self, index: int, following: range) -> Iterator[Stage]:
        if self.plan.on_disk:
            self.store.expect(part for i in (index, *following[:_STAGES_READ_AHEAD]) for part in self._reads(i))
        self.weight_cache.hold = self.plan.held[index]
        self._prepare(self.stages[index])
        yield self.stages[index]
        self.weight_cache.release()

    def _each(self, micro_batches: list[MicroBatch]) -> Iterator[MicroBatch]:
        for micro in micro_batches:
            self.check()
            self.store.disk.advance()
            yield micro

    def _input(self, index: int, micro: MicroBatch) -> Tensor:
        if index in (0, self.body.start):
            return micro.ids_T
        return self.store.take(hidden_states_name(micro.number))

    @torch.no_grad()
    def _run(self, indices: range, micro_batches: list[MicroBatch], output_name: Callable[[int], str]) -> None:
        """Stages that keep nothing for a backward pass."""
        for index in indices:
            name = output_name if index == indices[-1] else hidden_states_name
            with self._turn(index, range(index + 1, self._head + 1)) as stage:
                for micro in self._each(micro_batches):
                    self.store.put(name(micro.number), stage(self._input(index, micro), micro.context))

    @torch.no_grad()
    def run_stages(self, indices: range, x: Tensor, context: Context) -> Tensor:
        """One input through those stages of the model as it is shipped."""
        self.weight_cache.step = None
        for index in indices:
            with self._turn(index, range(0)) as stage:
                x = stage(x, context)
        return x

    def continued(self, ids_T: Tensor, context: Context) -> Tensor:
        """The head's input for tokens that follow those in the context's cache."""
        if self.model.whole_body is None:
            return self.run_stages(self.body, ids_T, context)
        self.weight_cache.step = None
        self.weight_cache.hold = False
        try:
            return self.model.whole_body(ids_T, context)
        finally:
            self.weight_cache.release()

    def at_head(self, batch: Batch, step: int | None) -> Iterator[HeadInput]:
        """Run the body, and yield each micro-batch during the head's turn."""
        micro_batches = self._split(batch)
        POOL.next_batch()
        self.weight_cache.step = step
        self._run(self.body, micro_batches, hidden_states_name)
        with self._turn(self._head, range(0)):
            for micro in self._each(micro_batches):
                yield HeadInput(self._input(self._head, micro), micro.targets_T, micro.context, micro.packed)

    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        """The summed loss of the batch's supervised tokens, by the model as shipped or as it acts in that step."""
        return self.whole_loss(self._own_share(batch), step)

    @torch.no_grad()
    def whole_loss(self, batch: Batch, step: int | None) -> float:
        """The same, by this process alone."""
        head = self.model.head
        parts = self.at_head(batch, step)
        return sum(head.loss(part.hidden_states_TD, part.targets_T, part.context) for part in parts)

    @torch.no_grad()
    def sequence_log_probs(self, batch: Batch) -> Tensor:
        """The log-probability of each sample's supervised tokens, by this process alone."""
        by_identity: dict[int, float] = {}  # micro-batches may be in another order
        for part in self.at_head(batch, None):
            log_probs = part.sequence_log_probs(self.model.head).tolist()
            by_identity.update(zip(map(id, part.packed.samples), log_probs, strict=True))
        return torch.tensor([by_identity[id(sample)] for sample in batch], dtype=torch.float64)

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        """At its supervised tokens, all at once, and by this process alone: so for few labels or few tokens."""
        by_identity: dict[int, Tensor] = {}
        for part in self.at_head(batch, None):
            logits = self.model.head(part.hidden_states_TD[part.targets_T >= 0], part.context).cpu()
            counts = [len(Batch([sample]).targets) for sample in part.packed.samples]
            by_identity.update(zip(map(id, part.packed.samples), logits.split(counts), strict=True))
        return torch.cat([by_identity[id(sample)] for sample in batch])

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Tensor:
        """An embedding model's vector for each sample, or any other model's `logits`."""
        head = self.model.head
        if not isinstance(head, PoolingHead):
            return self.logits(batch)
        parts = self.at_head(batch, None)
        return torch.cat([head.vectors(part.hidden_states_TD, part.targets_T, part.context).cpu() for part in parts])

    def outputs_in_passes(self, samples: Iterable[Sample]) -> Iterator[Tensor]:
        """The `outputs` of any number of samples, with only one micro-batch of them in memory at a time."""
        group: list[Sample] = []
        tokens = 0
        for sample in samples:
            if group and tokens + len(sample.ids_S) > self.plan.micro_batch * self.seq:
                yield self.outputs(Batch(group))
                group = []
                tokens = 0
            group.append(sample)
            tokens += len(sample.ids_S)
        if group:
            yield self.outputs(Batch(group))
