"""What search is learned from: queries with their passages, pairs with a score, or texts with labels."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shoestring.data.chat.values import as_list, as_text, as_truth, is_blank, structure_in_cell, tidied
from shoestring.data.readers.layouts.columns import (
    FIND_LABEL,
    FIRST_NAMES,
    SECOND_NAMES,
    Columns,
    Layout,
    choose_keys,
    first_matching,
    matching,
    named_keys,
    recognise,
)
from shoestring.data.readers.layouts.labels import as_number
from shoestring.data.readers.records import BadRecord, Labelled, LeftOut, Query, Record

# In each list, the first name that a record has counts.
QUERY_NAMES = ("query", "anchor", "question", "questions", "prompt", "q")
_POSITIVE_NAMES = ("positive", "positives", "pos", "positive passages", "positive passage", "chosen")
DOCUMENT_NAMES = (*_POSITIVE_NAMES, "passage", "document", "doc", "context")
ANSWER_NAMES = ("answer", "answers", "best answer", "response", "completion", "a")
_SCORE_NAMES = ("score", "label", "similarity", "similarity score", "relatedness score", "relevance", "is duplicate")
_NEGATIVE = re.compile(r"(hard.?)?(negatives?|neg)(.?passages?)?(.?\d+)?|rejected", re.IGNORECASE)
_ALIASES = {"prompt": "query", "response": "passage", "chosen": "passage", "rejected": "negative", "verdict": "score"}
_PAIR_ALIASES = {"text": "query", "text_pair": "passage", "label": "score"}


def texts_in(value: object, key: str) -> tuple[str, ...]:
    """One text or a list of them. Each may be an object with a "text", and perhaps a "title"."""
    found = structure_in_cell(value, key)
    items = as_list(found)
    if isinstance(value, str) and not (isinstance(found, list) and all(map(_is_passage, items))):
        items = [value]  # it may happen to be JSON
    texts = []
    for item in items:
        if isinstance(item, dict) and "text" in item:
            item = " ".join(filter(None, (as_text(item.get(part), key) for part in ("title", "text"))))
        texts.append(tidied(as_text(item, key)).strip())
    return tuple(dict.fromkeys(filter(None, texts)))


def _is_passage(item: object) -> bool:
    return isinstance(item, str) or (isinstance(item, dict) and "text" in item)


def _score(value: object, key: str) -> float:
    score = as_number(as_text(value, key))
    if score is None and (truth := as_truth(value)) is not None:
        score = float(truth)
    if score is None:
        found = "empty" if is_blank(value) else f"{as_text(value, key)!r:.40}"
        fix = "Write it like 1234.5, or leave that column out: --columns query=A,passage=B."
        raise BadRecord(f'the score "{key}" is {found}', fix)
    return score


@dataclass(frozen=True)
class QueryLayout(Layout):
    def read(self, row: Mapping[str, Any]) -> Record:
        keys = self.keys
        if all(is_blank(row.get(key)) for key in keys.values()):
            return ""
        if as_truth(row.get("unanswered")):  # as `synth` marks them
            raise LeftOut("questions that no passage answers")
        if not (query := tidied(as_text(row.get(keys["query"]), keys["query"])).strip()):
            raise BadRecord(f'the query "{keys["query"]}" is empty', "Fill it in.")
        key = keys["passage"]
        if is_blank(row.get(key)):
            key = keys.get("or else", key)
        if not (positives := texts_in(row.get(key), key)):
            raise BadRecord(f'the query has no passage: "{key}" is empty', "Give the passage that answers it.")
        negative_keys = (key for part, key in keys.items() if part.startswith("negative"))
        negatives = tuple(text for key in negative_keys for text in texts_in(row.get(key), key))
        if set(positives) & set(negatives):
            raise BadRecord("one passage is both the right one and a wrong one", "Remove it from the negatives.")
        score = _score(row.get(keys["score"]), keys["score"]) if "score" in keys else None
        if score is not None and (negatives or positives[1:]):
            raise BadRecord("the record has one score for several passages", "Give each pair a row of its own.")
        is_symmetric = bool(matching([keys["passage"]], SECOND_NAMES))
        return Query.of(query, positives, negatives, score=score, is_symmetric=is_symmetric)


@dataclass(frozen=True)
class LabelledQueryLayout(Layout):
    def read(self, row: Mapping[str, Any]) -> Record:
        record = super().read(row)
        if not isinstance(record, Labelled):
            return record
        if record.several is not None and len(record.several) != 1:
            raise BadRecord("search learns from one label a text", "Keep one, or use --objective classify.")
        return Query.of(record.text, label=record.label, is_symmetric=True)


def given_roles(keys: tuple[str, ...], columns: Columns) -> dict[str, list[str]]:
    """The keys that `--columns` names, under the roles of search. The names of other tasks' roles will do too."""
    aliases = _ALIASES | (_PAIR_ALIASES if "text_pair" in dict(columns) else {})
    return {aliases.get(part, part): found for part, found in named_keys(keys, columns).items()}


def passage_keys(keys: tuple[str, ...]) -> list[str]:
    """In the file that `synth` writes, the passage is the answer's source."""
    is_written = {"prompt", "completion", "source"} <= set(keys)
    return ["source"] if is_written else first_matching(keys, (*DOCUMENT_NAMES, *SECOND_NAMES, *ANSWER_NAMES))


def _labelled(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    layout = recognise(keys, columns if "label" in dict(columns) else (*columns, FIND_LABEL))
    return LabelledQueryLayout(**vars(layout)) if layout and layout.keys.keys() == {"text", "label"} else None


@functools.lru_cache(maxsize=256)
def recognise_query(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    given = given_roles(keys, columns)
    is_given = bool(given) and all(given.values())
    if is_given and "text" in given:
        return _labelled(keys, columns)
    given = given if is_given else {}
    query = given.get("query") or first_matching(keys, (*QUERY_NAMES, *FIRST_NAMES))
    free = tuple(key for key in keys if key not in query)
    passage = given.get("passage") or passage_keys(keys if "source" in keys else free) or matching(free, ["text"])
    if not query and passage and matching(passage, SECOND_NAMES):
        query = matching(keys, ["text"])
    if not (query and passage):
        return _labelled(keys, ())
    parts = {"query": query, "passage": passage}
    if passage == ["source"] and "completion" in keys:
        parts["or else"] = ["completion"]
    if "passage" in given:
        parts |= {part: given[part] for part in ("negative", "score") if part in given}
    else:
        parts |= {f"negative {key}": [key] for key in keys if _NEGATIVE.fullmatch(key)}
        # Beside an answer or a positive, a score is a count of votes or a teacher's, and a label is a category.
        may_be_wrong = len(parts) == 2 and not matching(passage, (*_POSITIVE_NAMES, *ANSWER_NAMES))
        if may_be_wrong and (score := first_matching(keys, _SCORE_NAMES)):
            parts["score"] = score
    return QueryLayout(*choose_keys(parts, keys), is_given)
