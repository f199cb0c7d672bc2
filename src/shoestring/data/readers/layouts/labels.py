"""A text's label, and which spellings name the same class."""

import logging
import re
import unicodedata
from collections.abc import Sequence

from shoestring.data.chat.values import ClassLabel, as_text, structure_in_cell, tidied
from shoestring.data.readers.records import BadRecord, Labelled, ReadStats
from shoestring.errors import InputError

_ONE_LABEL = "a classifier gives each text only one"
_FIX = "Keep one label a text, or train a classifier for each label, with yes and no as its classes."
log = logging.getLogger(__name__)


def labelled(text: str, value: object, key: str) -> Labelled:
    """A list of one label is that label. One that its file stores as a number is accepted as that number too."""
    listed = structure_in_cell(value, key)
    if isinstance(listed, list):
        if len(listed) > 1:
            raise BadRecord(f'"{key}" has several labels, and {_ONE_LABEL}', _FIX)
        value = listed[0] if listed else None
    if not (label := as_text(value, key).strip()):
        raise BadRecord(f'"{key}" is empty', "Fill it in.")
    return Labelled.of(tidied(text), label, (label, str(int(value))) if isinstance(value, ClassLabel) else ())


def label_key(label: str) -> str:
    """Letter case, what joins the words and a full stop make no other label, and 1.0 is 1."""
    key = unicodedata.normalize("NFKC", label).casefold()
    key = re.sub(r"(?<=\w)[.。]$", "", key)
    key = re.sub(r"(?<=[^\W\d])-(?=[^\W\d])|[\s_]+", " ", key)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key)


def _refuse_lists(labels: Sequence[str]) -> None:
    """Such as "billing, delivery", where each is a label of its own or the two also come in another order."""
    keys = set(map(label_key, labels))
    seen: dict[frozenset[str], list[str]] = {}
    for label in labels:
        parts = [label_key(part.strip(" '\"[](){}")) for part in re.split(r"[,;|\n]", label)]
        is_reordered = seen.setdefault(frozenset(parts), parts) != parts
        is_decimal = re.fullmatch(r"-?\d+,\d+", label) is not None and not is_reordered
        if len(set(parts)) > 1 and not is_decimal and (is_reordered or keys.issuperset(parts)):
            raise InputError(f"{label!r} is a list of several labels, and {_ONE_LABEL}.\n{_FIX}")


def class_names(stats: ReadStats, known: Sequence[str] = ()) -> dict[str, str]:
    """For each label in the data, the name of its class: a known one, or else its commonest spelling."""
    _refuse_lists([label for label in stats.labels if label not in known])
    by_key = {label_key(name): name for name in reversed(known)}
    names = {}
    for label in sorted(stats.labels, key=lambda label: (-stats.labels[label], label)):
        if label in known:
            names[label] = label
        else:
            number = stats.label_numbers.get(label)
            names[label] = by_key.setdefault(label_key(label), number if number and number in known else label)
    if respelt := [f"{label!r} as {name!r}" for label, name in names.items() if label != name]:
        more = f", and {len(respelt) - 8:,} more" if respelt[8:] else ""
        log.warning("Some labels are spelt in two ways. Reading %s%s.", ", ".join(respelt[:8]), more)
    return names
