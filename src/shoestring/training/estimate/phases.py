"""The scheduled phases of a run whose model changes, and what each will take."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from shoestring.planning.cost_model import Rates
from shoestring.planning.plan import Plan
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.training.setup.run_setup import RunSetup

_ALIKE = 0.2  # a log ratio of costs that the noise of timing would drown


@dataclass(frozen=True)
class Phase:
    steps: range  # counted from 1
    setup: RunSetup
    plan: Plan
    cost: float  # of a step, against one of the first phase


class Phases:
    def __init__(self, setup: RunSetup, baseline_rss: int) -> None:
        self._setup = setup
        self._baseline_rss = baseline_rss
        self._known = dict[ModelShape, tuple[RunSetup, Plan, float]]()

    def _planned(self, model_shape: ModelShape) -> tuple[RunSetup, Plan, float]:
        if (key := ModelShape(model_shape.shape, 0.0, model_shape.factors)) not in self._known:
            candidate = (setup := self._setup.with_shape(model_shape)).fit(self._baseline_rss)
            self._known[key] = setup, candidate.plan(self._baseline_rss), candidate.step_s(Rates())
        return self._known[key]

    def of(self, start: int, steps: int) -> list[Phase]:
        reshaping = self._setup.config.reshaping
        begun = list(
            (reshaping if reshaping.span else reshaping.over(steps)).phases(self._setup.model_shape, start, steps)
        )
        ends = [*(after for after, _ in begun[1:]), steps]
        first_s = self._planned(self._setup.model_shape)[2]
        planned = (self._planned(model_shape) for _, model_shape in begun)
        return [
            Phase(range(after + 1, end + 1), setup, plan, seconds / first_s)
            for (after, _), end, (setup, plan, seconds) in zip(begun, ends, planned, strict=True)
        ]

    def _power(self, phases: list[Phase], first_s: float, step_s: Callable[[RunSetup], float]) -> float:
        """Planned costs, raised to this, are real ones. It is found by timing the phase least like the first."""
        other = max(phases, key=lambda phase: abs(math.log(phase.cost)))
        if abs(math.log(other.cost)) < _ALIKE:
            return 1.0
        return min(2.0, max(0.0, math.log(step_s(other.setup) / first_s, other.cost)))

    def steps_in(self, seconds: float, start: int, first_s: float, step_s: Callable[[RunSetup], float]) -> int:
        """The most steps after `start` that fit in that time, and at least one. The first takes `first_s`."""
        most = max(1, int(seconds // first_s))
        power = self._power(self.of(start, start + most), first_s, step_s)

        def taken_s(steps: int) -> float:
            return first_s * sum(len(phase.steps) * phase.cost**power for phase in self.of(start, start + steps))

        while taken_s(most) < seconds:  # later phases may be the faster
            most *= 2
        return max(1, bisect.bisect(range(1, most + 1), seconds, key=taken_s))
