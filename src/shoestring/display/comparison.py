"""A fine-tune's answers before and after, in words."""

import textwrap

from shoestring.runs.comparison import Answer, Comparison

SCORE_NAMES = {
    "accuracy": "Accuracy",
    "accuracy_normalized": "Accuracy, by length",
    "exact_match": "Exact match",
    "f1": "F1",
    "valid_json": "Valid JSON",
    "number_match": "Same last number",
}
_SHOWN = 3
_WIDTH = 100  # characters of each text


def scored_on(comparison: Comparison) -> str:
    asked = len(comparison.scored)
    count = f"{asked:,}" if asked == comparison.examples else f"{asked:,} of {comparison.examples:,}"
    return f"{count} {'held-out' if comparison.is_held_out else 'taught'} examples"


def drift_in_words(comparison: Comparison) -> str:
    return f"The loss on general questions has moved by {comparison.drift:+.2f} nats a token."


def _side_by_side(answer: Answer) -> list[str]:
    texts = {"Asked": answer.question, "Wanted": answer.expected, "Before": answer.before, "After": answer.after}
    lines = (textwrap.wrap(" ".join(text.split())[: 2 * _WIDTH], _WIDTH) or [""] for text in texts.values())
    return [f"{name:6}  {first}{'…' if rest else ''}" for name, (first, *rest) in zip(texts, lines, strict=True)]


def before_and_after(comparison: Comparison) -> str:
    scored = comparison.scored
    lines = [""]
    for answer in scored[:: max(1, len(scored) // _SHOWN)][:_SHOWN]:
        lines += [*_side_by_side(answer), ""]
    if scored:
        title = f"On {scored_on(comparison)}"
        lines.append(f"{title}  Before   After")
        for name, after in comparison.after.items():
            lines.append(f"{SCORE_NAMES[name]:{len(title)}}  {comparison.before[name]:6.0%}  {after:6.0%}")
    return "\n".join([*lines, drift_in_words(comparison), ""])
