"""The scores of the tasks that write no text: their names, and what a comparison of them must say."""

from collections.abc import Mapping
from typing import Any

TASK_SCORE_NAMES = {
    "accuracy": "Accuracy",
    "recall_at_1": "Right one first",
    "mrr": "MRR",
    "ndcg_at_10": "nDCG@10",
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "spearman": "Spearman's correlation",
    "mae": "Mean absolute error",
}
_IN_PROGRESS = {  # those that a line of progress has room for
    "accuracy": "accuracy",
    "recall_at_1": "right one first",
    "ndcg_at_10": "nDCG@10",
    "f1": "F1",
    "spearman": "Spearman",
}
_NOTICEABLE = 0.005  # a gain of less is no gain


def format_score(name: str, value: float, digits: int = 1) -> str:
    """`digits` follow the point of a percentage."""
    if name == "mae":
        return f"{value:.4g}"
    return f"{value:.{digits + 2}f}" if name in ("mrr", "ndcg_at_10", "spearman") else f"{value:.{digits}%}"


def described_task_scores(row: Mapping[str, Any]) -> list[str]:
    """Those in a row of metrics.jsonl."""
    found = ((name, row.get(f"val_{name}")) for name in _IN_PROGRESS)
    return [f"{_IN_PROGRESS[name]} {format_score(name, value)}" for name, value in found if value is not None]


def task_score_rows(
    before: Mapping[str, float], after: Mapping[str, float], keyword: Mapping[str, float], scored_on: str
) -> list[tuple[str, str, str]]:
    """A title, and the scores before and after. `before` is empty if the model had no head for the task."""

    def cell(scores: Mapping[str, float], name: str) -> str:
        return format_score(name, scores[name]) if name in scores else "-"

    rows = []
    for number, name in enumerate(after):
        title = TASK_SCORE_NAMES[name] + ("" if number else f", on {scored_on}")
        rows.append((title, cell(before, name), cell(after, name)))
    for name in list(keyword)[:1]:
        rows.append((f"{TASK_SCORE_NAMES[name]} by keyword search, with no training", "", cell(keyword, name)))
    return rows


def task_verdicts(
    name: str,
    before: Mapping[str, float],
    after: Mapping[str, float],
    keyword: Mapping[str, float],
    *,
    is_held_out: bool,
) -> list[str]:
    """What a user must not overlook. `name` is that of the score that decides; more of it is better."""
    found = []
    title = TASK_SCORE_NAMES[name]
    now = format_score(name, after[name])
    if name in before:
        change = f"{title} is {now}, and was {format_score(name, before[name])}"
        if after[name] < before[name] - _NOTICEABLE:
            found.append(f"The run made the model worse: {change}. Keep the model that it began with.")
        elif after[name] < before[name] + _NOTICEABLE and is_held_out:
            found.append(f"The run did not make the model better: {change}.")
    if name in keyword and keyword[name] > after[name] + _NOTICEABLE:
        theirs = format_score(name, keyword[name])
        found.append(f"A keyword search, with no training, does better: {title} is {theirs}, against {now}.")
    return found
