"""A text's labels, and which spellings name the same class."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from shoestring.data.chat.values import ClassLabel, as_text, structure_in_cell, tidied
from shoestring.data.readers.records import Labelled, NoLabel, ReadStats

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
log = logging.getLogger(__name__)


def labelled(text: str, value: object, key: str, text_pair: str | None = None) -> Labelled:
    """A label that its file stores as a number is accepted as that number too."""
    listed = structure_in_cell(value, key)
    items = listed if isinstance(listed, list) else [value]
    labels = tuple(dict.fromkeys(filter(None, (as_text(item, key).strip() for item in items))))
    numbers = [str(int(item)) for item in items if isinstance(item, ClassLabel)]
    record = Labelled.of(tidied(text), ", ".join(labels), (*labels, *numbers) if len(numbers) == 1 else ())
    record = replace(record, text_pair=text_pair and tidied(text_pair))
    if not labels:
        raise NoLabel(key, replace(record, several=(), accepted=()))
    return replace(record, several=labels) if isinstance(listed, list) else record


def as_number(label: str) -> float | None:
    """None unless it is a plain number. A comma could mean decimals or thousands, so it is not read."""
    label = unicodedata.normalize("NFKC", label).replace("\u2212", "-").strip()
    number = float(label) if _NUMBER.fullmatch(label) else math.inf
    return number if abs(number) < 1e30 else None


def label_key(label: str) -> str:
    """Letter case, what joins the words and a full stop make no other label, and 1.0 is 1."""
    key = unicodedata.normalize("NFKC", label).casefold()
    key = re.sub(r"(?<=\w)[.。]$", "", key)
    key = re.sub(r"(?<=[^\W\d])-(?=[^\W\d])|[\s_]+", " ", key)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key)


def split_labels(label: str) -> list[str]:
    return [name for part in re.split(r"[,;|\n]", label) if (name := part.strip(" '\"[](){}"))]


def are_lists(labels: Collection[str]) -> bool:
    """Such as "billing, delivery", where each is a label of its own or the two also come in another order."""
    keys = set(map(label_key, labels))
    seen: dict[frozenset[str], list[str]] = {}
    for label in labels:
        parts = [label_key(part) for part in split_labels(label)]
        is_reordered = seen.setdefault(frozenset(parts), parts) != parts
        is_decimal = re.fullmatch(r"-?\d+,\d+", label) is not None and not is_reordered
        if len(set(parts)) > 1 and not is_decimal and (is_reordered or keys.issuperset(parts)):
            return True
    return False


def has_several_labels(stats: ReadStats, known: Sequence[str] = ()) -> bool:
    """Whether any text has."""
    return stats.has_several_labels or are_lists([label for label in stats.labels if label not in known])


def class_names(stats: ReadStats, known: Sequence[str] = (), *, splits: bool | None = None) -> dict[str, str]:
    """For each label in the data, the name of its class: a known one, or else its commonest spelling.

    With `splits`, "billing, delivery" is two labels. By default it is if the data shows that.
    """
    splits = has_several_labels(stats, known) if splits is None else splits
    counts = Counter[str]()
    for label, count in stats.labels.items():
        is_whole = not splits or label in known or label in stats.listed_labels
        counts.update(dict.fromkeys([label] if is_whole else split_labels(label), count))
    by_key = {label_key(name): name for name in reversed(known)}
    names = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        if label in known:
            names[label] = label
        else:
            number = stats.label_numbers.get(label)
            names[label] = by_key.setdefault(label_key(label), number if number and number in known else label)
    if respelt := [f"{label!r} as {name!r}" for label, name in names.items() if label != name]:
        more = f", and {len(respelt) - 8:,} more" if respelt[8:] else ""
        log.warning("Some labels are spelt in two ways. Reading %s%s.", ", ".join(respelt[:8]), more)
    return names
