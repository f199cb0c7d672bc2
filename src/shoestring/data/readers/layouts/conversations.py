"""A row as a conversation, once it is known which of its keys holds which part."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shoestring.data.chat.masks import weighs_something
from shoestring.data.chat.parts import only_text
from shoestring.data.chat.tools import tool_calls, tool_definitions
from shoestring.data.chat.turns import Turn, TurnReader, answer, as_messages, supervised_turns
from shoestring.data.chat.values import as_structure, as_text, as_truth, is_blank, tidied, without_nulls
from shoestring.data.readers.layouts.choices import accepted_answers, chosen_answer, listed_choices, shown_choices
from shoestring.data.readers.records import BadRecord, Conversation, LeftOut, PairNotWanted, UnclearColumn
from shoestring.settings.units import columns_flag

CHOICE = "choice_"  # with a letter, the part of a column that holds one choice
VERDICT = "verdict"  # the part of a column that says whether the answer is good; with its key, unless it was named
_TURNS_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*(["'])(role|from|content|value)\1\s*:""")
_BAD_WORDS = re.compile(
    r"bad|wrong|incorrect|rejected|reject|undesirable|dispreferred|disliked?|thumbs?[ _-]?down|down|failed|👎", re.I
)
_ANSWER_LISTS = ("target", "gold", "ground_truth", "references")
_TURN_KEYS = {"role", "from", "messages", "parts"}
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")


def _holds_turns(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and (bool(first.keys() & _TURN_KEYS) or first.get("type") in _ITEM_TYPES)


def is_about_quality(part: str) -> bool:
    return part in ("weight", "last_only", "chosen", "rejected") or part.startswith(VERDICT)


def says_bad(verdict: object) -> bool:
    if isinstance(verdict, BadRecord):
        raise verdict
    if isinstance(verdict, list):  # one for each step of the answer
        return any(step is False for step in verdict)
    if isinstance(verdict, str) and (_BAD_WORDS.fullmatch(verdict.strip()) or verdict.strip() == "-1"):
        return True
    return as_truth(verdict) is False or verdict == -1


def is_number(value: object) -> bool:
    return re.fullmatch(r"-?[0-9]+(\.0+)?", str(value).strip()) is not None


def rejected_is_a_flag(keys: Mapping[str, str], value: object) -> bool:
    """Whether the key of the rejected answer holds a yes or no about the other one instead."""
    if "chosen" in keys or keys["rejected"].strip().casefold() != "rejected":
        return isinstance(value, bool)
    return as_truth(value) is not None


def pairs_error(keys: Mapping[str, str]) -> BadRecord:
    """`keys` has those of the chosen answer and of the rejected one, and perhaps of the prompt."""
    main = next((part for part in ("prompt", "messages") if part in keys), None)
    columns = f"{main}={keys[main]},response={keys['chosen']}" if main else f"messages={keys['chosen']}"
    otherwise = "" if main else f" If it is one text, name it as text={keys['chosen']}."
    return PairNotWanted(
        f'"{keys["chosen"]}" and "{keys["rejected"]}" make it a preference pair',
        f"Give --objective dpo or, to learn the better answer alone, {columns_flag(columns)}.{otherwise}",
    )


class Row:
    def __init__(self, keys: Mapping[str, str], row: Mapping[str, Any]) -> None:
        """`keys` has the row's key for each part."""
        self._keys = keys
        self._values = {part: row.get(key) for part, key in keys.items()}
        question = self._values.get("prompt")
        if isinstance(question, dict) and "stem" in question:  # as ARC and CommonsenseQA were first published
            self._keys = {"choices": keys["prompt"], **keys}
            self._values |= {"prompt": question["stem"], "choices": question.get("choices")}
        self._reader = TurnReader()
        self._remarks = self._reader.remarks
        self._accepted: list[str] = []

    def _text(self, part: str) -> str:
        return tidied(as_text(self._values.get(part), self._keys.get(part, part)))

    def _has(self, part: str) -> bool:
        return not is_blank(self._values.get(part))

    def conversation(self, remarks: Iterable[str]) -> Conversation:
        self._remarks += remarks
        self._check_verdicts()
        turns = self._listed_turns() if "messages" in self._keys else self._exchange()
        self._apply_last_only(turns)
        messages = as_messages(turns)
        system = only_text(self._values.get("system"), self._keys.get("system", ""), self._remarks)
        if system.strip() and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        if not supervised_turns(messages):
            if any("weight" in message for message in messages):
                raise LeftOut("conversations in which no answer is marked to be learned")
            raise BadRecord("the conversation has no answer to learn", "Add an assistant's turn after a user's.")
        if self._has("rejected"):
            self._check_rejected(messages[-1]["content"])
        tools = tool_definitions(self._values.get("tools"), self._keys.get("tools", "")) + self._reader.tools
        if self._reader.is_padded:
            tools = without_nulls(tools)
        accepted = tuple(self._accepted) if len(self._accepted) > 1 else ()
        return Conversation(messages, tools or None, remarks=tuple(dict.fromkeys(self._remarks)), accepted=accepted)

    def _check_verdicts(self) -> None:
        """Leave the record out if it says that its answer is bad, as data for KTO does."""
        for part, key in self._keys.items():
            value = self._values[part]
            is_condemned = part.startswith(VERDICT) and says_bad(value)
            is_rejected = part == "rejected" and self._rejected_is_a_flag and as_truth(value)
            if is_condemned and part.casefold() in (f"{VERDICT} label", f"{VERDICT} labels") and is_number(value):
                raise UnclearColumn(
                    key,
                    f'"{key}" is {value}, which may mark a bad answer or be the number of a class',
                    f"To learn every row, give {self._columns_flag()}. To leave out the bad ones, give "
                    f"{self._columns_flag(label=key)}. To learn from good and bad, give --objective kto.",
                )
            if is_condemned or is_rejected:
                raise LeftOut(f'answers that "{key}" marks as bad')

    def _columns_flag(self, **more: str) -> str:
        """The flag that names the record's content, and no column about its quality."""
        named = {part: key for part, key in self._keys.items() if not is_about_quality(part)} | more
        return columns_flag(",".join(f"{part}={key}" for part, key in named.items()))

    @property
    def _rejected_is_a_flag(self) -> bool:
        return rejected_is_a_flag(self._keys, self._values["rejected"])

    def _check_rejected(self, learned: str) -> None:
        key = self._keys["rejected"]
        if self._rejected_is_a_flag:
            return
        if self._values["rejected"] == learned:
            raise LeftOut(f'answers that are the same as "{key}"')
        self._remarks.append(f'one answer of each pair is learned, and "{key}" is not used. --objective dpo uses both')

    def _listed_turns(self) -> list[Turn]:
        entries = self._reader.entries(self._values["messages"], self._keys["messages"])
        groups = [self._reader.read_entry(entry) for entry in entries]
        self._apply_mask(groups)
        turns = [turn for group in groups for turn in group]
        if turns and turns[-1].role != "assistant":
            if self._has("response"):
                return self._completed(turns)
            if self._has("chosen") and self._has("rejected"):
                raise pairs_error(self._keys)
        return turns

    def _apply_mask(self, groups: list[list[Turn]]) -> None:
        """A weight for the whole record, or a list with one for each turn or for each answer."""
        if not self._has("weight"):
            return
        key = self._keys["weight"]
        mask = self._values["weight"]
        if isinstance(mask, str) and mask.lstrip().startswith("["):
            mask = as_structure(mask, key)
        if not isinstance(mask, list):
            try:
                is_learned = weighs_something(mask, key)
            except BadRecord as bad:
                fix = f"Write 0 or 1. To learn every row alike, give {self._columns_flag()}."
                raise UnclearColumn(key, bad.cause, fix) from None
            if not is_learned:
                raise LeftOut(f'records whose "{key}" is 0 or false')
            return
        answers = [group for group in groups if any(turn.role == "assistant" for turn in group)]
        if len(mask) not in (len(groups), len(answers)):
            cause = f'"{key}" has {len(mask)} entries, for {len(groups)} turns of which {len(answers)} are answers'
            raise BadRecord(cause, "Give it one for each turn.")
        for group, weight in zip(groups if len(mask) == len(groups) else answers, mask, strict=True):
            if not weighs_something(weight, key):
                for turn in group:
                    turn.is_learned = False

    def _apply_last_only(self, turns: list[Turn]) -> None:
        if as_truth(self._values.get("last_only")):
            last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
            for turn in turns[:last_question]:
                turn.is_learned = False

    def _completed(self, prompt: list[Turn]) -> list[Turn]:
        """Only the completion is learned, as in TRL. Answers inside the prompt are context."""
        completion = self._response()
        if [(turn.role, turn.text) for turn in prompt] == [
            (turn.role, turn.text) for turn in completion[: len(prompt)]
        ]:
            completion = completion[len(prompt) :]  # preference data often repeats the prompt in each answer
        if prompt and prompt[-1].role == "assistant" and completion and completion[0].role == "assistant":
            raise BadRecord("the prompt ends inside the answer", "Move its last turn into the completion.")
        for turn in prompt:
            turn.is_learned = False
        return prompt + completion

    def _response(self, choices: Mapping[str, str] | None = None) -> list[Turn]:
        key = self._keys["response"]
        value = self._values["response"]
        in_a_cell = isinstance(value, str) and self._prompt_in_a_cell and _TURNS_IN_A_CELL.match(value)
        if in_a_cell or _holds_turns(value):
            turns = self._reader.read(value, key)
            if turns and self._has("reasoning") and not turns[-1].reasoning:
                turns[-1].reasoning = answer("", self._text("reasoning")).reasoning
            if turns:
                return turns
            value = ""
        if choices:
            text = chosen_answer(choices, tidied(value) if isinstance(value, str) else value, key)
            self._accepted = next(([text, *each] for each in choices.items() if text == ". ".join(each)), [])
        elif "answer" in key.casefold() or (isinstance(value, list) and key.casefold() in _ANSWER_LISTS):
            self._accepted = accepted_answers(value, key)
            text = self._accepted[0]
        else:
            text = as_text(value, key)
        reply = answer(tidied(text), self._text("reasoning"))
        reply.calls = tool_calls(self._values.get("tool_calls"), self._keys.get("tool_calls", ""))
        if not reply.text.strip() and not reply.calls:
            raise BadRecord(f'"{key}" is empty', "Fill it in.")
        return [reply]

    @property
    def _prompt_in_a_cell(self) -> bool:
        prompt = self._values.get("prompt", self._values.get("messages"))
        return isinstance(prompt, str) and _TURNS_IN_A_CELL.match(prompt) is not None

    def _choices(self) -> dict[str, str]:
        if self._has("choices"):
            return listed_choices(self._values["choices"], self._keys["choices"])
        parts = [part for part in self._keys if part.startswith(CHOICE) and self._has(part)]
        return {part.removeprefix(CHOICE).upper(): self._text(part) for part in parts}

    def multiple_choice(self) -> tuple[str, str, list[str], int] | None:
        """The context, the question, the choices and the index of the right one; None if the row has no such."""
        choices = self._choices()
        if not choices or "response" not in self._keys:
            return None
        answers = [f"{label}. {text}" for label, text in choices.items()]
        chosen = chosen_answer(choices, self._values["response"], self._keys["response"])
        if chosen not in answers:
            return None
        return self._context(), self._text("prompt"), list(choices.values()), answers.index(chosen)

    def _context(self) -> str:
        passages = self._values.get("context")
        if isinstance(passages, list):
            return "\n\n".join(as_text(passage, self._keys["context"]) for passage in passages)
        return self._text("context")

    def _history(self) -> list[Turn]:
        """Its answers are learned too, as in LlamaFactory and ms-swift."""
        earlier = as_structure(self._values["history"], "history") if self._has("history") else []
        if isinstance(earlier, list) and all(isinstance(entry, dict) for entry in earlier):
            return self._reader.read(earlier, "history")
        if not isinstance(earlier, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
            raise BadRecord('"history" is not a list of pairs', 'Write [["question", "answer"], ...].')
        return self._reader.read([{"user": asked, "assistant": answered} for asked, answered in earlier], "history")

    def _exchange(self) -> list[Turn]:
        if self._prompt_in_a_cell or _holds_turns(self._values["prompt"]):
            turns = self._completed(prompt := self._reader.read(self._values["prompt"], self._keys["prompt"]))
            asking = next((turn for turn in reversed(prompt) if turn.role == "user"), None)
            if asking and (context := self._context()).strip() not in asking.text:
                asking.text += "\n\n" + context
        else:
            choices = self._choices()
            question = "\n\n".join(filter(str.strip, (self._text("prompt"), self._context(), shown_choices(choices))))
            if not question:
                raise BadRecord(f'"{self._keys["prompt"]}" is empty', "Fill it in.")
            response = self._response(choices)
            repeats_it = any(turn.role == "user" and turn.text == question for turn in response)
            turns = response if repeats_it else [Turn("user", question), *response]
        turns = self._history() + turns
        self._apply_mask([[turn] for turn in turns])
        return turns
