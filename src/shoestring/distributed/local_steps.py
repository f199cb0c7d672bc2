"""`--sync-every`: each process trains alone, and now and then all apply the mean of what they have changed.

This is DiLoCo (Douillard et al. 2023): that mean is the gradient of an outer optimizer, SGD with Nesterov momentum.
"""

from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor

from shoestring.data.sampling.batches import Batch
from shoestring.distributed.engine import DistributedEngine
from shoestring.engine.step import Engine, Outcome
from shoestring.nn.weights import Weight
from shoestring.randomness import derive_seed

# The paper's 0.7 and 0.9 are for large batches and thousands of exchanges. In a CPU's runs, less momentum ended lower.
# The mean of noisy changes is smaller than any of them, which a rate above 1 makes up for.
OUTER_LR = 1.2
OUTER_MOMENTUM = 0.3
# The outer step overshoots where the loss curves steeply. So in this last share of a run, it fades to the plain mean.
FADING_SHARE = 0.3


class LocalStepsEngine(DistributedEngine):
    def _forward_and_backward(self, batch: Batch, counts: Mapping[str, int]) -> float:
        """The whole batch's loss is the leader's to report."""
        loss = self._summed(lambda: Engine._forward_and_backward(self, batch, counts))
        return 0.0 if self.process_group.rank else loss

    def _outcome(self, loss: float, norm: float) -> Outcome:
        """All clip alike, by the root mean square of the norms of their own mean gradients."""
        return self._agreed_outcome(loss, self.process_group.size * norm * norm)

    def update(self, outcome: Outcome, *, count: int, lr: float, decay: float, clip: float) -> None:
        for weight in self.job.param_updaters:
            self._begin(weight)
        super().update(outcome, count=count, lr=lr, decay=decay, clip=clip)
        self.flush()
        step = self.weight_cache.step or count
        if step % self.job.sync_every == 0 or step == self.job.last_step:
            for weight in self.job.param_updaters:
                for rows in weight.spec.tiles:
                    self._sync(weight, rows, step)

    def _begin(self, weight: Weight) -> None:
        store = self.store
        synced, momentum = self._sharing.outer_state(weight)
        for rows in () if synced in store else weight.spec.tiles:
            store.write(synced, rows, store.blank(synced, rows).copy_(store.read(weight.spec, rows)))
        for spec in (momentum, *self._sharing.residuals(weight)):
            for rows in () if spec in store else spec.tiles:
                store.write(spec, rows, store.blank(spec, rows).zero_())

    def _sync(self, weight: Weight, rows: range, step: int) -> None:
        specs = [weight.spec, *self._sharing.outer_state(weight), *self._sharing.residuals(weight)]
        tiles = [self.store.read(spec, rows) for spec in specs]
        own, synced, momentum, *residuals = tiles
        change = own - synced
        self._sum(weight, change, residuals, derive_seed(self.job.seed, "sync", step, weight.spec.name, rows.start))
        change.div_(self.process_group.size)
        momentum.mul_(OUTER_MOMENTUM).add_(change)
        strength = min(1.0, (1 - step / self.job.last_step) / FADING_SHARE)
        synced.add_(change, alpha=1 + strength * (OUTER_LR - 1))
        synced.add_(momentum, alpha=strength * OUTER_LR * OUTER_MOMENTUM)
        own.copy_(synced)
        for spec, tile in zip(specs, tiles, strict=True):
            self.store.write(spec, rows, tile)

    def _sum(self, weight: Weight, change: Tensor, residuals: list[Tensor], seed: int) -> None:
        compressor = self._sharing.compressor
        if compressor and self._sharing.compresses(weight):
            works = compressor.sum(change, residuals, seed)
        else:
            works = iter([dist.all_reduce(change, async_op=True)])
        for work in works:
            self._wait(work)
