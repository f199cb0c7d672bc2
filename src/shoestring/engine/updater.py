"""Applies an update to the weights in the store, now or just before each is next used."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from shoestring.nn.weights import Weight, WeightCache
from shoestring.optim.rule import Update
from shoestring.planning.plan import Job
from shoestring.store.disk import Part


class Updater:
    def __init__(self, job: Job, weight_cache: WeightCache) -> None:
        self._job = job
        self._weight_cache = weight_cache
        self._store = weight_cache.store
        self.pending: dict[Weight, Update] = {}

    def begin(self, update: Update) -> None:
        update = replace(update, seed=self._job.seed)
        undecayed = replace(update, decay=0.0)
        own = filter(self._job.sharing.updates, self._job.param_updaters)
        self.pending = {weight: undecayed if weight.is_vector else update for weight in own}

    def reads(self, weight: Weight) -> Iterator[Part]:
        param_updater = self._job.param_updaters[weight]
        for part, rows in enumerate(param_updater.parts):
            yield from ((weight.spec, rows), (weight.gradient, rows), *param_updater.state_rows(part))

    def apply(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if update := self.pending.pop(weight, None):
                for part in range(len(self._job.param_updaters[weight].parts)):
                    self._apply(weight, part, update)
                self._store.delete(weight.gradient.name)

    def _apply(self, weight: Weight, part: int, update: Update) -> None:
        store = self._store
        param_updater = self._job.param_updaters[weight]
        rows = param_updater.parts[part]
        places = param_updater.state_rows(part)
        value = store.read(weight.spec, rows)
        gradient = store.read(weight.gradient, rows)
        state = [store.read(*place) if place[0] in store else store.blank(*place).zero_() for place in places]
        param_updater.apply(part, value, gradient, state, update)
        for place, tensor in zip([(weight.spec, rows), *places], [value, *state], strict=True):
            store.write(*place, tensor)
        self._weight_cache.offer(weight, rows, value)
