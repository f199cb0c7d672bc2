"""A fine-tune's answers before and after, in words."""

import textwrap

from shoestring.runs.comparison import Answer, Comparison
from shoestring.runs.task_scores import TASK_SCORE_NAMES, task_score_rows

SCORE_NAMES = TASK_SCORE_NAMES | {
    "accuracy": "Accuracy",
    "accuracy_normalized": "Accuracy, by length",
    "exact_match": "Exact match",
    "f1": "F1",
    "valid_json": "Valid JSON",
    "number_match": "Same last number",
}
NOT_A_TEST = "It was trained on those examples, so they do not show how it does on new ones. For that, give --val."
_SHOWN = 3
_WIDTH = 100  # characters of each text


def scored_on(comparison: Comparison) -> str:
    asked = len(comparison.scored)
    count = f"{asked:,}" if asked == comparison.examples else f"{asked:,} of {comparison.examples:,}"
    if comparison.is_table and comparison.is_held_out:
        return f"{count} unseen wordings"
    return f"{count} {'held-out' if comparison.is_held_out else 'taught'} examples"


def _right_row(what: str, answers: list[Answer]) -> tuple[str, str, str]:
    before = sum(each.was_right for each in answers) / max(1, len(answers))
    after = sum(each.is_right for each in answers) / max(1, len(answers))
    return f"Right, of {what}", f"{before:.0%}", f"{after:.0%}"


def score_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    """A title, and the scores before and after."""
    if comparison.main_score:
        return task_score_rows(comparison.before, comparison.after, comparison.keyword, scored_on(comparison))
    rows = []
    if comparison.is_table:
        if comparison.is_held_out:
            rows.append(_right_row(f"{len(comparison.taught):,} taught questions", comparison.taught))
        rows.append(_right_row(scored_on(comparison), comparison.scored))
    else:
        for name, after in comparison.after.items():
            title = f"{SCORE_NAMES[name]}, on {scored_on(comparison)}"
            rows.append((title, f"{comparison.before[name]:.0%}", f"{after:.0%}"))
    scores = comparison.scores
    if scores.lookup is not None:
        rows.append(("The same by a keyword lookup, with no training", "", f"{scores.lookup:.0%}"))
    if scores.with_passage is not None:
        rows.append(("The same by the untuned model, given the best passage", "", f"{scores.with_passage:.0%}"))
    if comparison.everyday:
        title = f"Right, of {len(comparison.everyday)} everyday questions"
        rows.append((title, f"{scores.everyday_before:.0%}", f"{scores.everyday_after:.0%}"))
    return rows


def _side_by_side(answer: Answer, *, has_before: bool) -> list[str]:
    texts = {"Asked": answer.question, "Wanted": answer.expected, "Before": answer.before, "After": answer.after}
    if not has_before:  # the base had no such head
        del texts["Before"]
    lines = (textwrap.wrap(" ".join(text.split())[: 2 * _WIDTH], _WIDTH) or [""] for text in texts.values())
    return [f"{name:6}  {first}{'…' if rest else ''}" for name, (first, *rest) in zip(texts, lines, strict=True)]


def before_and_after(comparison: Comparison) -> str:
    """A few answers, of which the last is a miss if there is one, and the scores."""
    scored = comparison.scored
    misses = [answer for answer in scored if answer.expected and not answer.is_right]
    shown = dict.fromkeys([*scored[:: max(1, len(scored) // _SHOWN)][: _SHOWN - 1], *(misses[:1] or scored[-1:])])
    lines = [""]
    for answer in shown:
        lines += [*_side_by_side(answer, has_before=bool(comparison.before) or not comparison.main_score), ""]
    if rows := score_rows(comparison):
        width = max(len(title) for title, _, _ in rows)
        lines += [
            f"{title:{width}}  {before:>6}  {after:>6}" for title, before, after in [("", "Before", "After"), *rows]
        ]
    if comparison.after and not comparison.is_held_out:
        lines.append(NOT_A_TEST)
    return "\n".join([*lines, ""])
