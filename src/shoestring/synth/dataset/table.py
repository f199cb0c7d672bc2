"""For each fact of a table: other wordings of its question, and near questions that the table does not answer."""

import functools
import re
from collections.abc import Sequence

from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.languages import detect_language, request_for_language
from shoestring.data.facts.lookup import Lookup
from shoestring.data.facts.table import Fact
from shoestring.data.facts.words import holds, split_words
from shoestring.synth.dataset.units import Ask, Exchange, Reply, Row, Unit, chat, rough_tokens, unit_id

_WORDINGS = 8  # in a reply
_ROUNDS = 2
_NEAR = 3
_TOKENS_A_LINE = 17
_SHOWN_ANSWER = 300  # characters
_MOST_COVERAGE = 0.5  # a near question with more of a fact's keywords may be a wording of it
_SYSTEM = "You help to test a help desk. You write what its different users would type, one message a line."
_EXAMPLE_ROW = "Question: When does the pool open?\nAnswer: The pool opens at 7 am every day.\n\n"
_REWORD = "Write {count} messages{language} that ask for this same answer, in other words."
_REWORDED = (
    "1. What time can I start swimming?\n2. pool opening hours\n3. I'd like an early swim, how soon do you let people "
    "in?\n4. Tell me when the baths open up in the morning"
)
_ASK_NEAR = "Write {count} questions{language} on other matters at the same place, which this does not answer."
_NEAR_QUESTIONS = "1. Can I rent a towel?\n2. Do you give diving lessons?"
_JUDGE = 'Someone wrote: "{wording}"\n\nWhich question do they mean?\nA. {first}\nB. {second}\n\nAnswer with A or B.'


class Table:
    """What the units of one table share."""

    def __init__(self, facts: Sequence[Fact], decline: str | None) -> None:
        self.facts = facts
        self.keywords = Keywords(facts, {})
        self.in_language = request_for_language(" ".join(fact.questions[0] for fact in facts))
        self.decline = decline or self.keywords.language.decline
        self._questions = [(question, fact) for fact in facts for question in fact.questions]

    @functools.cached_property
    def _lookup(self) -> Lookup:
        return Lookup([question for question, _ in self._questions])

    def nearest(self, wording: str) -> tuple[str, Fact] | None:
        index = self._lookup.nearest(wording)
        return None if index is None else self._questions[index]


class FactUnit(Unit):
    noun = "fact"

    def __init__(self, fact: Fact, table: Table, place: str) -> None:
        self._fact = fact
        self._table = table
        self._source = f"{fact.questions[0]}\n{fact.answer}"
        tokens = 2 * rough_tokens(self._source) + _TOKENS_A_LINE * (_WORDINGS * _ROUNDS + _NEAR) + 200
        super().__init__(unit_id(fact, table.decline), place, tokens)

    def _ask(self, request: str, example: str, count: int, seed: int) -> Ask:
        in_language = self._table.in_language
        question = self._fact.questions[seed % len(self._fact.questions)]
        shown = (_EXAMPLE_ROW + request.format(count=len(example.splitlines()), language=""), example)
        prompt = f"Question: {question}\nAnswer: {self._fact.answer[:_SHOWN_ANSWER]}\n\n"
        prompt += request.format(count=count, language=in_language)
        room = 2.5 if in_language else 1.4
        return Ask(chat(_SYSTEM, [shown], prompt), round(room * _TOKENS_A_LINE * count), 0.8, seed)

    def _messages(self, replies: Sequence[Reply]) -> list[str]:
        """The lines that can be a user's message in the table's language."""
        messages = []
        for reply in replies:
            lines = [line.strip('"') for line in reply.lines if not line.endswith(":")]
            if not lines:
                self.dropped[reply.fault or "the reply held no question"] += 1
            for line in lines:
                if self._table.in_language and detect_language([line]).code == "en":
                    self.dropped["it is not in the table's language"] += 1
                elif not self._table.keywords.of(line):
                    self.dropped["the question does not stand alone"] += 1
                else:
                    messages.append(line)
        return messages

    def _fault(self, wording: str) -> str | None:
        questions = " ".join(self._fact.questions)
        if any(word[0].isdigit() and not holds(questions, word) for word in split_words(wording)):
            return "it has a number that the question lacks"
        if holds(wording, self._fact.answer):
            return "the question gives its answer away"
        return "it does not say which row it means" if self._table.keywords.lacks_subject(wording) else None

    def exchange(self) -> Exchange:
        """The writer judges each wording that looks more like another row's question than like its own."""
        asks = [self._ask(_REWORD, _REWORDED, _WORDINGS, seed) for seed in range(_ROUNDS)]
        *reworded, near = yield [*asks, self._ask(_ASK_NEAR, _NEAR_QUESTIONS, _NEAR, 0)]
        wordings = []
        doubtful = []
        for wording in dict.fromkeys(self._messages(reworded)):
            nearest = self._table.nearest(wording)
            if fault := self._fault(wording):
                self.dropped[fault] += 1
            elif nearest and nearest[1] != self._fact:
                doubtful.append((wording, nearest[0]))
            else:
                wordings.append(wording)
        own = self._fact.questions[0]
        # A small model may give one letter whatever it is asked, so it is asked in both orders.
        orders = ((wording, pair) for wording, rival in doubtful for pair in ((own, rival), (rival, own)))
        prompts = (_JUDGE.format(wording=wording, first=first, second=second) for wording, (first, second) in orders)
        verdicts = yield [Ask(chat("", [], prompt), 4) for prompt in prompts]
        letters = [re.findall(r"\b[AB]\b", verdict.text)[:1] for verdict in verdicts]
        for (wording, _), first, second in zip(doubtful, letters[::2], letters[1::2], strict=True):
            if first + second == ["A", "B"]:
                wordings.append(wording)
            else:
                self.dropped["it may mean another row"] += 1

        answer: Row = {"completion": self._fact.answer, "source": self._source}
        rows = [{"prompt": question} | answer | {"written_by": None} for question in self._fact.questions]
        rows += [{"prompt": wording} | answer for wording in wordings]
        for question in self._messages([near]):
            if self._table.keywords.coverage(question) > _MOST_COVERAGE:
                self.dropped["the table may answer this near question"] += 1
            else:
                rows.append({"prompt": question, "completion": self._table.decline, "source": None, "unanswered": True})
        return rows
