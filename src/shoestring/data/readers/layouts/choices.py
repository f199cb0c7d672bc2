"""The answers of public question sets: one among several choices, or a list of accepted answers."""

import re
import string
from collections.abc import Mapping
from typing import Any

from shoestring.data.chat.values import as_list, as_text, first_of, is_blank, structure_in_cell
from shoestring.data.readers.records import BadRecord, LeftOut

_FIX = 'Write ["first choice", "second choice", ...].'


def accepted_answers(value: object, name: str) -> list[str]:
    """The answers that SQuAD, TriviaQA, Natural Questions and their kin accept. The first is the one to learn."""
    if isinstance(value, str):
        parsed = structure_in_cell(value, name)
        first = parsed[0] if isinstance(parsed, list) and parsed else parsed
        is_listed = isinstance(parsed, list) and "answers" in name.casefold() and not isinstance(first, dict | list)
        if not is_listed and not (isinstance(first, dict) and first.keys() & {"answer_start", "aliases"}):
            return [value]  # JSON is a common answer in its own right
        value = parsed
    if isinstance(value, dict) and isinstance(value.get("spans"), list):  # DROP's are the parts of one answer
        value = [", ".join(dict.fromkeys(as_text(span, name) for span in value["spans"]))]
    elif isinstance(value, dict) and value.keys() & {"text", "value"}:
        value = as_list(first_of(value, "text", "value")) + as_list(value.get("aliases") or [])
    if not isinstance(value, list):
        return [as_text(value, name)]
    answers = [as_text(item.get("text", item) if isinstance(item, dict) else item, name) for item in value]
    if not answers:
        raise LeftOut("questions that have no answer")
    return list(dict.fromkeys(filter(str.strip, answers))) or [""]


def listed_choices(value: Any, name: str) -> dict[str, str]:
    """The choices by their labels, from the layouts of MMLU, ARC, CommonsenseQA and MedQA."""
    value = structure_in_cell(value, name)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels = value.get("label") or string.ascii_uppercase[: len(value["text"])]
        if not isinstance(labels, list | str) or len(labels) != len(value["text"]):
            raise BadRecord(f'"{name}" has not one label for each text', _FIX)
        value = [{"label": label, "text": text} for label, text in zip(labels, value["text"], strict=True)]
    if isinstance(value, dict):
        return {label: as_text(text, name) for label, text in value.items() if text is not None}
    if not isinstance(value, list):
        raise BadRecord(f'"{name}" is not a list of choices', _FIX)
    if len(value) > len(string.ascii_uppercase):
        raise BadRecord(f'"{name}" has more than 26 choices', "Put them into the question.")
    choices = {}
    for letter, choice in zip(string.ascii_uppercase, value, strict=False):
        if isinstance(choice, dict):
            label = as_text(first_of(choice, "label", "key") or letter, name)
            choices[label] = as_text(first_of(choice, "text", "value") or choice, name)
        else:
            # AQuA's choices carry their letters: "A)21".
            choices[letter] = re.sub(rf"^\(?{letter}(\)\s*|[.:]\s+)", "", as_text(choice, name))
    return choices


def shown_choices(choices: Mapping[str, str]) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def chosen_answer(choices: Mapping[str, str], value: object, name: str) -> str:
    """The right choice, given by its label, its text or its index from 0. Any other text is the answer as it is."""
    given = as_text(value, name).strip()
    if is_blank(given):
        return ""
    labels = list(choices)
    by_text = [label for label in labels if choices[label].strip() == given]
    by_label = [label for label in labels if label.casefold() == given.strip("().").casefold()]
    is_index = re.fullmatch(r"-?[0-9]{1,9}", given) is not None
    by_index = labels[int(given) : int(given) + 1] if is_index and int(given) >= 0 else []
    if by_label:
        label = by_label[0]
    elif by_index and by_text and by_index[0] not in by_text and isinstance(value, str):
        raise BadRecord(f'"{name}" is {given}, the index of one choice and the text of another', "Give its letter.")
    elif by_index or by_text:
        label = (by_index or by_text)[0]
    elif is_index or (len(given) == 1 and given.isalpha()):
        raise BadRecord(f'"{name}" is {given}, which is none of the choices', "Give its letter, or count from 0.")
    else:
        return given
    return f"{label}. {choices[label]}"
