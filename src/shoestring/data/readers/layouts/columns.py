"""Recognising what a record holds by its keys, or a table by its columns."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shoestring.data.chat.masks import LEARN_KEYS
from shoestring.data.chat.rendered import parse_rendered
from shoestring.data.chat.values import as_text, is_blank
from shoestring.data.readers.layouts.conversations import CHOICE, VERDICT, Row, pairs_error
from shoestring.data.readers.layouts.labels import labelled
from shoestring.data.readers.records import BadRecord, Conversation, Record
from shoestring.settings.units import ALL_COLUMN_PARTS, COLUMN_PARTS, columns_flag

Columns = tuple[tuple[str, str], ...]  # each part's column, as `--columns` names it

FIND_LABEL = ("label", "")  # among the columns: wanted, under any of its usual names

# The two texts of a pair.
FIRST_NAMES = ("sentence1", "sentence 1", "text1", "text 1", "text a", "sentence a", "question1", "premise")
SECOND_NAMES = (
    "sentence2",
    "sentence 2",
    "text2",
    "text 2",
    "text b",
    "sentence b",
    "question2",
    "hypothesis",
    "text pair",
)
_NUMBER_NAMES = ("score", "value", "rating", "similarity", "is duplicate")  # a classifier's labels, if it has no others

_ANSWERS = ("response", "answer", "completion", "output", "reply", "text", "messages", "conversation")


def _of_answers(*adjectives: str) -> tuple[str, ...]:
    """Such as "chosen response" and "response chosen"."""
    return tuple(name for word in adjectives for noun in _ANSWERS for name in (f"{word} {noun}", f"{noun} {word}"))


_NAMES = {
    "text": ("text",),
    "label": ("label", "labels", "category", "class", "intent", "sentiment", "target"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("question", "questions", "prompt", "instruction", "query", "problem", "user", "q"),
    "response": ("answer", "answers", "best answer", "response", "completion", "output", "solution", "assistant", "a"),
    "reasoning": (
        "reasoning",
        "reasoning content",
        "chain of thought",
        "cot",
        "complex cot",
        "rationale",
        "thinking",
        "think",
        "thought",
        "thoughts",
    ),
    "context": ("input", "context"),
    "system": ("system", "system prompt", "system instruction", "systeminstruction", "system message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "tool_calls": ("tool calls", "function call", "function calls"),
    "choices": ("choices", "options"),
    "weight": (*LEARN_KEYS, "sample weight", "message loss mask"),
    "last_only": ("mask history", "train on last turn", "train on last only"),
    "chosen": ("chosen", "preferred", "accepted", *_of_answers("chosen", "preferred")),
    "rejected": ("rejected", "dispreferred", *_of_answers("rejected", "dispreferred", "non preferred")),
}
_RARER_NAMES = {  # looked for only where a record has none of the usual ones
    "messages": ("contents", "chat", "dialog", "dialogue", "turns"),
    "response": (
        "answerkey",
        "answer key",
        "answer idx",
        "correct answer",
        "correct",
        "gold",
        "ground truth",
        "target",
    ),
    "context": ("passage", "support"),
    "prompt": ("input", "inputs", "question stem"),
    "chosen": ("better", *_of_answers("good", "better", "winning", "accepted")),
    "rejected": ("worse", *_of_answers("bad", "worse", "losing")),
}
_VERDICTS = (
    "label",
    "labels",
    "kto tag",
    "is correct",
    "correct",
    "is good",
    "good",
    "thumbs up",
    "feedback",
    "vote",
    "rating",
    "verdict",
)
_CHOICE_COLUMN = re.compile(r"(?:(?:option|choice) ?)?([a-j])|op([a-e])")
_NAMEABLE = {part for main, others in ALL_COLUMN_PARTS.items() for part in (main, *others)}
_ABOUT_QUALITY = ("weight", "last_only", "rejected")  # these count even where --columns does not name them
# Beside these columns, `text` is the same example in some model's template.
_TRAINERS_LAYOUTS = ({"messages"}, {"conversations"}, {"instruction", "output"}, {"prompt", "completion"})
_NOT_CONTENT = re.compile(
    r"\b(u?u?id|index|idx|unnamed|no|nr|date|time|timestamp|created?|updated?|url|title|model|source|lang|language"
    r"|rejected|bad|wrong|incorrect|worse|negative)\b"
)
_MEANINGFUL = re.compile(
    r"\b(loss|mask|reasoning|reward|score|rating|rejected|bad|images?|audios?|videos?|documents|tools?)\b"
)


def _plain(key: str) -> str:
    return re.sub(r"[\s_:*-]+", " ", key.casefold()).strip()


@dataclass(frozen=True)
class Layout:
    keys: Mapping[str, str]  # by part
    description: str
    is_given: bool  # by --columns
    doubtful: tuple[str, ...] = ()  # keys that are not used, though they may change what a record means

    def read(self, row: Mapping[str, Any]) -> Record:
        """A row with nothing in it is an empty text."""
        values = {part: row.get(key) for part, key in self.keys.items()}
        if "text" in values:
            if not isinstance(values["text"], str | BadRecord | None):
                raise BadRecord(f'"{self.keys["text"]}" is not a string', "Write it in double quotes.")
            text = as_text(values["text"], "text")
            if not self.is_given and "label" not in values and (messages := parse_rendered(text)):
                flag = columns_flag(f"text={self.keys['text']}")
                remark = f"the text is a conversation in a chat template, so its turns are read. {flag} keeps it whole"
                return Row({"messages": "messages"}, {"messages": messages}).conversation([remark])
            if "label" not in values or not text.strip():
                return text
            second = as_text(values["text_pair"], self.keys["text_pair"]) if "text_pair" in values else None
            if second is not None and not second.strip():
                raise BadRecord(f'"{self.keys["text_pair"]}" is empty', "Give the pair its second text.")
            return labelled(text, values["label"], self.keys["label"], second)
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in values.values()):
            return ""
        return self._conversation(row)

    def _conversation(self, row: Mapping[str, Any]) -> Conversation:
        remarks = (
            f'the key "{key}" is not understood, and not used' for key in self.doubtful if not is_blank(row[key])
        )
        conversation = Row(self.keys, row).conversation(remarks)
        for key in self.doubtful:
            medium = _plain(key).removesuffix("s")
            if medium in ("image", "audio", "video") and f"<{medium}>" in conversation.text:
                raise BadRecord(f'the conversation is about its "{key}", and only text can be learned', "Remove it.")
        return conversation


def choose_keys(found: Mapping[str, list[str]], keys: tuple[str, ...]) -> tuple[dict[str, str], str]:
    """Each part's one key, and that choice in words."""
    for part, matches in found.items():
        if len(set(matches)) < len(matches):
            raise BadRecord(f"two columns are named {matches[0]}", "Rename one.")
        if len(matches) > 1:
            if part not in _NAMEABLE:
                raise BadRecord(f"{' and '.join(matches)} could each be the {part}", "Remove or rename one.")
            named = {name: options for name, options in found.items() if name in _NAMEABLE or name.startswith(CHOICE)}
            choice = ",".join(f"{name}={options[0]}" for name, options in named.items())
            raise BadRecord(f"{' and '.join(matches)} could each be the {part}", f"Choose: {columns_flag(choice)}.")
    chosen = {part: matches[0] for part, matches in found.items()}
    unused = ", ".join(key for key in keys if key and key not in chosen.values())
    description = ", ".join(f"{part.removesuffix(' ' + key)}={key}" for part, key in chosen.items())
    return chosen, f"{description}; not used: {unused}" if unused else description


def matching(keys: Iterable[str], names: Iterable[str]) -> list[str]:
    wanted = set(map(_plain, names))
    return [key for key in keys if _plain(key) in wanted]


def first_matching(keys: Iterable[str], names: Iterable[str]) -> list[str]:
    """The keys with the first of those names that any has."""
    return next(filter(None, (matching(keys, [name]) for name in names)), [])


def pair_keys(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Empty unless the record has both texts of a pair."""
    first = first_matching(keys, (*FIRST_NAMES, "text"))
    second = first_matching(keys, SECOND_NAMES)
    return {"text": first, "text_pair": second} if first and second else {}


def _choice_columns(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Such as A, B, C and D, in MMLU's tables."""
    matches = {key: _CHOICE_COLUMN.fullmatch(_plain(key)) for key in keys}
    found = {CHOICE + (match[1] or match[2]): [key] for key, match in matches.items() if match}
    return found if {CHOICE + "a", CHOICE + "b"} <= found.keys() else {}


def keys_by_name(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """The keys that could be each part. None is listed for two parts, but a label may be a verdict."""
    choices = _choice_columns(keys)
    free = [key for key in keys if [key] not in choices.values()]
    found = {part: matching(free, names) for part, names in _NAMES.items()}
    for part, names in _RARER_NAMES.items():
        is_missing = not found[part] and not (found["text"] and part != "context")
        if is_missing and not (part == "messages" and found["prompt"]) and (part != "rejected" or found["chosen"]):
            found[part] = matching(free, names)
    found["context"] = [key for key in found["context"] if key not in found["prompt"]]
    found["text"] = ["text"] if "text" in keys else found["text"][:1]
    if found["prompt"] and found["rejected"] and found["text"] and not (found["chosen"] or found["response"]):
        is_flag = _plain(found["rejected"][0]) == "rejected"  # it may say yes or no about a text
        found |= {} if is_flag else {"chosen": found["text"], "text": []}
    return found | choices


def _conversation_layout(parts: dict[str, list[str]], keys: tuple[str, ...], *, is_given: bool) -> Layout:
    taken = {key for matches in parts.values() for key in matches}
    free = [key for key in keys if key not in taken]
    verdicts = {f"{VERDICT} {key}": [key] for key in matching(free, _VERDICTS)}
    doubtful = tuple(key for key in free if _MEANINGFUL.search(_plain(key)))
    return Layout(*choose_keys(parts | verdicts, keys), is_given, doubtful)


def named_keys(keys: tuple[str, ...], columns: Columns) -> dict[str, list[str]]:
    """The keys that `--columns` names for each part."""
    return {part: [key for key in keys if key == name] or matching(keys, [name]) for part, name in columns if name}


def _given_layout(given: dict[str, list[str]], found: dict[str, list[str]], keys: tuple[str, ...]) -> Layout | None:
    if "text" in given:
        label = {"label": found["label"]} if found["label"] else {}
        return Layout(*choose_keys(label | given if "label" in given else given | label, keys), is_given=True)
    named = {key for matches in given.values() for key in matches}
    others = {part: matches for part, matches in found.items() if matches and not named & set(matches)}
    if found["chosen"] and "rejected" not in given and (rejected := named & set(found["rejected"])):
        raise BadRecord(
            f'--columns names "{min(rejected)}", which holds the worse answers', f"Name {found['chosen'][0]}."
        )
    parts = given | {part: others[part] for part in _ABOUT_QUALITY if part in others and part not in given}
    if "prompt" in given and not given.keys() & {"response", "chosen"} and "response" in others:
        parts["response"] = others["response"]
    if "chosen" in parts or not ("messages" in parts or parts.keys() >= {"prompt", "response"}):
        _refuse_pairs(others | given)
        return None
    return _conversation_layout(parts, keys, is_given=True)


def _refuse_pairs(found: Mapping[str, list[str]]) -> None:
    if found.get("chosen") and found.get("rejected"):
        raise pairs_error({part: matches[0] for part, matches in found.items() if matches})


@functools.lru_cache(maxsize=256)
def recognise(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """None if the keys mean nothing. Raises `BadRecord` if they could mean two things."""
    given = named_keys(keys, columns)
    found = keys_by_name(keys)
    found["label"] = (matching(keys, ["label"]) or found["label"]) if FIND_LABEL in columns else []
    if given and all(given.values()):
        return _given_layout(given, found, keys)
    if FIND_LABEL not in columns and any(names <= set(map(_plain, keys)) for names in _TRAINERS_LAYOUTS):
        found["text"] = []
    for main, others in COLUMN_PARTS.items():
        if not found[main] or (main == "prompt" and not found["response"]):
            continue
        if main == "text":
            return Layout(*choose_keys({part: found[part] for part in (main, *others) if found[part]}, keys), False)
        parts = {part: found[part] for part in (main, *others) if found[part] and part != "label"}
        if main == "prompt":
            parts |= _choice_columns(keys)
        return _conversation_layout(parts, keys, is_given=False)
    _refuse_pairs(found)
    return None


@functools.lru_cache(maxsize=256)
def recognise_labelled(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """Beside what `recognise` finds: pairs, numbers, and the prompts and completions that `synth` writes."""
    given = named_keys(keys, columns)
    if given and all(given.values()):
        return recognise(keys, columns)
    found = keys_by_name(keys)
    label = matching(keys, ["label"]) or found["label"] or first_matching(keys, _NUMBER_NAMES)
    text = found["text"] or matching(keys, ["sentence"])
    if label and (texts := pair_keys(keys) or ({"text": text} if text else {})):
        return Layout(*choose_keys(texts | {"label": label}, keys), is_given=False)
    if {"prompt", "completion"} <= set(keys) and not text:
        return Layout(*choose_keys({"text": ["prompt"], "label": ["completion"]}, keys), is_given=False)
    return recognise(keys, columns)


def advice(keys: Iterable[str], columns: Columns, roles: tuple[str, ...]) -> str:
    """How to have unrecognised columns read in those roles. It names columns only where no others could be meant."""
    keys = [key for key in keys if key]
    if missing := [name for _, name in columns if name and not matching(keys, [name])]:
        return f"--columns names {', '.join(missing)}; correct that."
    if any(len(key) > 40 or key.endswith(("?", ".", "!")) for key in keys):
        return f"If that row is an example, add a header above it: {','.join(roles)}"
    usable = [key for key in keys if not _NOT_CONTENT.search(_plain(key))]
    if len(keys) == 1 and roles == ("prompt", "response") and not columns:
        return f"Name it with {columns_flag(f'text={keys[0]}')}."
    if roles == ("prompt", "response") and len(usable) == 2 and not matching(usable[:1], _NAMES["response"]):
        flag = columns_flag(",".join(f"{role}={key}" for role, key in zip(roles, usable, strict=True)))
    else:
        flag = "--columns " + ",".join(f"{role}=NAME" for role in roles)
    return f"Name them, as in {flag}" + (", or --columns text=NAME." if roles == ("prompt", "response") else ".")
