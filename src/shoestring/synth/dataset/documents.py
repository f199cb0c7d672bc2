"""Questions about a passage. The answer that is taught is the passage's own sentence, so it cannot be an invention.

A small model learns to find one of some hundred sentences far better than it learns to bind each name and number to
its question. The writer's short answer serves to check the pair, and later to score.
"""

import functools
import re
from collections.abc import Iterator

from shoestring.data.facts.languages import Language, detect_language, request_for_language
from shoestring.data.facts.words import has_answer, holds, join_words, split_words, stem
from shoestring.data.passages import Passage
from shoestring.synth.dataset.units import Ask, Exchange, Reply, Row, Unit, chat, rough_tokens, unit_id

_WORDS_A_QUESTION = 7
_QUESTIONS = (2, 5)  # about one statement
_TOKENS_A_QUESTION = 42  # with its other wording and its answer
_BACKGROUND_WORDS = 5
_FEWEST_SHARED_WORDS = 2  # that a question has in common with its passage
_SYSTEM = (
    "You write quiz questions on one sentence: who, what, when, where, how or why. Each names its subject, so that it "
    "is clear without the text. Ask each in two wordings, and copy its short answer from the sentence."
)
_EXAMPLE = (
    "Background: Vell harbour. The old harbour was rebuilt...\n\nWrite 3 questions on this sentence: Its lighthouse, "
    "designed by Ada Morrow, is 31 metres tall and runs on wave power.",
    "Q: Who designed the lighthouse of Vell harbour?\nOr: Which architect is behind Vell's lighthouse?\nA: Ada Morrow\n"
    "Q: How tall is the Vell lighthouse?\nOr: What is the height of the lighthouse in Vell?\nA: 31 metres\n"
    "Q: What does the Vell lighthouse run on?\nOr: Where does the harbour's light get its energy?\nA: wave power",
)
_LINE = re.compile(r"(q|question|or|a|answer) ?\d* ?[:\uff1a]\s*(.+)", re.IGNORECASE)
_NEEDS_THE_TEXT = re.compile(
    r"\b(the|this) (text|passage|sentence|paragraph|excerpt|author)\b|\b(mentioned|described|referred to)\b"
    r"|^\w+ \w+ (he|she|they|it|this|these)\b( \w+){0,2}\W*$",
    re.IGNORECASE,
)


def _pairs(reply: Reply) -> Iterator[tuple[list[str], str]]:
    """Each question's wordings, with its short answer."""
    wordings: list[str] = []
    for match in filter(None, map(_LINE.fullmatch, reply.lines)):
        kind = match[1].casefold()
        if kind.startswith("a"):
            if wordings:
                yield wordings, match[2].strip(' ."')
            wordings = []
        else:
            wordings = [*(wordings if kind == "or" else ()), match[2]]


def _keywords(text: str, language: Language) -> set[str]:
    return {stem(word) for word in split_words(text) if word.casefold() not in language.common_words}


class PassageUnit(Unit):
    noun = "passage"

    def __init__(self, passage: Passage) -> None:
        self._passage = passage
        fewest, most = _QUESTIONS
        sizes = (len(split_words(statement)) for statement in passage.statements)
        self._counts = [min(most, max(fewest, round(size / _WORDS_A_QUESTION))) for size in sizes]
        tokens = 2 * rough_tokens(passage.text) + _TOKENS_A_QUESTION * sum(self._counts)
        super().__init__(unit_id(passage.source), passage.place_of(passage.statements[0]), tokens)

    @functools.cached_property
    def _language(self) -> Language:
        return detect_language([self._passage.text])

    @functools.cached_property
    def _in_language(self) -> str:
        return request_for_language(self._passage.text)

    def _ask(self, index: int, temperature: float) -> Ask:
        """Shown whole sentences around this one, a small writer asks about those. It sees only how the last began."""
        title, statements, _ = self._passage
        count = self._counts[index]
        subject = f" {join_words(split_words(statements[index - 1])[:_BACKGROUND_WORDS])}..." if index else ""
        request = f"Write {count} questions{self._in_language} on this sentence: {statements[index]}"
        room = 2.5 if self._in_language else 1.3  # most tokenizers cut other languages finer
        messages = chat(_SYSTEM, [_EXAMPLE], f"Background: {title}.{subject}\n\n{request}")
        return Ask(messages, round(room * _TOKENS_A_QUESTION * count), temperature)

    def _fault(self, question: str, answer: str, statement: str) -> str | None:
        source = self._passage.source
        if not has_answer(statement, answer):
            return "the answer is not in the sentence"
        if holds(question, answer):
            return "the question gives its answer away"
        if self._in_language and detect_language([question]).code == "en":
            return "it is not in the document's language"
        if any(word[0].isdigit() and not holds(source, word) for word in split_words(question)):
            return "the question has a number that the passage lacks"
        shared = _keywords(question, self._language) & _keywords(source, self._language)
        if len(shared) < _FEWEST_SHARED_WORDS or _NEEDS_THE_TEXT.search(question):
            return "the question does not stand alone"
        return None

    def _rows(self, statement: str, reply: Reply) -> Iterator[Row]:
        pairs = [(question, answer) for wordings, answer in _pairs(reply) for question in wordings]
        if not pairs:
            self.dropped[reply.fault or "the reply held no question and answer"] += 1
        for question, answer in pairs:
            if fault := self._fault(question, answer, statement):
                self.dropped[fault] += 1
            else:
                yield {"prompt": question, "completion": statement, "short_answer": answer}

    def exchange(self) -> Exchange:
        """A statement that got no question is tried once more, with sampling."""
        rows: list[Row] = []
        for temperature in (0.0, 0.7):
            covered = {row["completion"] for row in rows}
            left = [index for index, statement in enumerate(self._passage.statements) if statement not in covered]
            replies = yield [self._ask(index, temperature) for index in left]
            for index, reply in zip(left, replies, strict=True):
                rows += self._rows(self._passage.statements[index], reply)
        covered = {row["completion"] for row in rows}
        if rows:
            self.gaps = [self._passage.place_of(each) for each in self._passage.statements if each not in covered]
        rows.sort(key=lambda row: self._passage.statements.index(row["completion"]))
        return [row | {"source": self._passage.source} for row in rows]
