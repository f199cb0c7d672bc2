"""Applies an update to the weights in the store, now or just before each is next used."""

from collections.abc import Iterable, Iterator

from shoestring.engine.plan import Job
from shoestring.nn.weights import Bench, Weight
from shoestring.optim.rules import Update
from shoestring.store.disk import Part


class Updater:
    def __init__(self, job: Job, bench: Bench) -> None:
        self._job, self._bench, self._store = job, bench, bench.store
        self.pending: dict[Weight, Update] = {}

    def begin(self, update: Update) -> None:
        self.pending = dict.fromkeys(self._job.model.trained, update)

    def reads(self, weight: Weight) -> Iterator[Part]:
        specs = [weight.spec, weight.gradient, *self._job.state(weight)]
        return ((spec, rows) for rows in self._job.rule(weight).parts(weight.spec) for spec in specs)

    def apply(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if update := self.pending.pop(weight, None):
                for rows in self._job.rule(weight).parts(weight.spec):
                    self._apply(weight, rows, update)
                self._store.delete(weight.gradient.name)

    def _apply(self, weight: Weight, rows: range, update: Update) -> None:
        store, specs = self._store, self._job.state(weight)
        value, gradient = store.read(weight.spec, rows), store.read(weight.gradient, rows)
        state = [store.read(spec, rows) if spec in store else store.blank(spec, rows).zero_() for spec in specs]
        self._job.rule(weight).apply(value, gradient, state, update)
        for spec, tensor in zip([weight.spec, *specs], [value, *state], strict=True):
            store.write(spec, rows, tensor)
        self._bench.offer(weight, rows, value)
