"""The scheduled phases of a run whose model changes, and what each will take."""

from dataclasses import dataclass

from shoestring.engine.ledger import Rates
from shoestring.engine.plan import Plan
from shoestring.settings.form import Form
from shoestring.training.draft import Draft


@dataclass(frozen=True)
class Phase:
    steps: range  # counted from 1
    draft: Draft
    plan: Plan
    cost: float  # of a step, against one of the first phase


class Phases:
    def __init__(self, draft: Draft, floor: int) -> None:
        self._draft, self._floor, self._known = draft, floor, dict[Form, tuple[Draft, Plan, float]]()

    def _planned(self, form: Form) -> tuple[Draft, Plan, float]:
        if (key := Form(form.shape, 0.0, form.factors)) not in self._known:
            candidate = (draft := self._draft.in_form(form)).fit(self._floor)
            self._known[key] = draft, candidate.plan(self._floor), candidate.step_s(Rates())
        return self._known[key]

    def of(self, start: int, steps: int) -> list[Phase]:
        reshaping = self._draft.recipe.reshaping
        begun = list((reshaping if reshaping.span else reshaping.over(steps)).phases(self._draft.form, start, steps))
        ends, first_s = [*(after for after, _ in begun[1:]), steps], self._planned(self._draft.form)[2]
        planned = (self._planned(form) for _, form in begun)
        return [
            Phase(range(after + 1, end + 1), draft, plan, seconds / first_s)
            for (after, _), end, (draft, plan, seconds) in zip(begun, ends, planned, strict=True)
        ]

    def steps_for(self, start: int, first_steps: int) -> int:
        """How many steps after `start` take as long as that many of the first phase."""
        steps = first_steps
        for _ in range(0 if self._draft.recipe.reshaping.is_static else 4):
            cost = sum(len(phase.steps) * phase.cost for phase in self.of(start, start + steps))
            steps = max(1, round(steps * (first_steps / cost) ** 0.9))
        return steps
