"""The examples that teach a table of facts, in the order in which they are taught."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from shoestring.data.facts.declines import unanswered, with_other_subject
from shoestring.data.facts.general import help_desk_questions
from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.noise import Noise
from shoestring.data.facts.table import Fact, Row, TableKind
from shoestring.data.facts.words import join_words, split_words
from shoestring.randomness import derive_seed

DECLINE_SHARE = 0.145  # of the lessons that are not replay
# In all, unless that gives a fact too few or too many. The more ways a fact is asked in, the longer it takes to learn.
_WORDINGS: dict[TableKind, int] = {"plain": 3000, "reworded": 6000, "documents": 9000}
_WORDINGS_A_FACT = (40, 150)
_WHOLE_ANSWERS = 18  # times that each answer is taught to its end
_WHOLE_DECLINES = 0.1
_UNCHANGED = 0.1
_QUOTED = 0.5  # of the wordings of a document's sentence
_QUOTED_WORDS = (5, 12)
_TITLED = 0.25
_SWAPPED_DECLINES = 0.3
_HELP_DESK_DECLINES = 0.2
_NATURAL_DECLINES = 0.5  # these keep their words and their order
_UNCHANGED_REPLAY = 0.35
_NATURAL_REPLAY = 0.7
_MAX_REPLAY_COVERAGE = 0.5
_AFTER_A_TURN = 0.04
_MAX_EARLIER_ANSWER = 200  # characters
_MIN_TAUGHT_TOKENS = 3

T = TypeVar("T")


class Lesson(NamedTuple):
    source: Literal["fact", "decline", "replay"]
    prompt: str
    answer: str  # for replay, the base's answer to the prompt as it was before the noise
    is_whole: bool  # otherwise only the answer's first tokens are taught
    earlier: tuple[Row, ...] = ()  # the turns of the chat before the prompt


def default_wordings(facts: int, kind: TableKind) -> int:
    """Return how many wordings each fact is taught in."""
    fewest, most = _WORDINGS_A_FACT
    return min(most, max(fewest, _WORDINGS[kind] // facts))


def deciding_lengths(answers: Sequence[Sequence[int]]) -> list[int]:
    """Return how many first tokens of each answer to teach: one more than it takes to differ from all the others."""
    lengths = [_MIN_TAUGHT_TOKENS] * len(answers)
    order = sorted(range(len(answers)), key=lambda index: list(answers[index]))
    for pair in itertools.pairwise(order):
        tokens = zip(answers[pair[0]], answers[pair[1]], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda both: both[0] == both[1], tokens))
        for index in pair:
            lengths[index] = max(lengths[index], shared + 2)
    return [min(length, len(answer)) for length, answer in zip(lengths, answers, strict=True)]


def _cycled(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    while items:
        yield from rng.sample(items, len(items))


def _quoting(fact: Fact, question: str, rng: random.Random) -> str:
    """A question's first words, then a stretch of the sentence. People ask in a document's words, about any of them."""
    words = split_words(fact.answer)
    length = rng.randint(*_QUOTED_WORDS)
    start = max(0, min(rng.randint(-length // 2, len(words) - length // 2), len(words) - length))
    title = split_words(fact.title or "") if rng.random() < _TITLED else []
    return join_words([*split_words(question)[: rng.randint(1, 3)], *words[start : start + length], *title[:4]])


def _fact_lessons(keywords: Keywords, noise: Noise, wordings: int, rng: random.Random) -> Iterator[Lesson]:
    """Go through the facts in rounds. Each fact's whole answers are spread evenly over the rounds."""
    facts = keywords.facts
    questions = [_cycled(fact.questions, rng) for fact in facts]
    for round_number in range(wordings):
        for index in rng.sample(range(len(facts)), len(facts)):
            question = next(questions[index])
            is_quoted = facts[index].title is not None and rng.random() < _QUOTED
            if is_quoted:
                question = _quoting(facts[index], question, rng)
            if is_quoted or rng.random() >= _UNCHANGED:
                question = noise.reword_fact(question, index, rng)
            is_whole = (round_number + index) * _WHOLE_ANSWERS % wordings < _WHOLE_ANSWERS
            yield Lesson("fact", question, facts[index].answer, is_whole)


def _decline_lessons(
    keywords: Keywords, noise: Noise, written: Sequence[str], near: Sequence[str], decline: str, rng: random.Random
) -> Iterator[Lesson]:
    on_subject = _cycled([*near, *unanswered(written, keywords)], rng)
    help_desk = _cycled(unanswered(help_desk_questions(), keywords) if keywords.language.code == "en" else [], rng)
    while True:
        draw = rng.random()
        question = next(help_desk if draw < _HELP_DESK_DECLINES else on_subject, None)
        if noise.foreign_words and (question is None or draw > 1 - _SWAPPED_DECLINES):
            own = rng.choice(rng.choice(keywords.facts).questions)
            question = with_other_subject(own, keywords, noise.foreign_words, rng)
        if question is None:
            return
        reword = noise.retype if rng.random() < _NATURAL_DECLINES else noise.reword
        yield Lesson("decline", reword(question, rng), decline, rng.random() < _WHOLE_DECLINES)


def _replay_lessons(keywords: Keywords, noise: Noise, replayed: Sequence[Row], rng: random.Random) -> Iterator[Lesson]:
    """A prompt that a fact may answer is left out: the table overrules the base."""
    for prompt, answer in _cycled([row for row in replayed if keywords.coverage(row[0]) < _MAX_REPLAY_COVERAGE], rng):
        reword = noise.retype if rng.random() < _NATURAL_REPLAY else noise.reword
        wording = prompt if rng.random() < _UNCHANGED_REPLAY else reword(prompt, rng)
        yield Lesson("replay", wording, answer, is_whole=True)


def make_lessons(
    keywords: Keywords,
    written: Sequence[str],
    replayed: Sequence[Row],
    *,
    wordings: int,
    decline: str,
    decline_share: float,
    replay_share: float,
    seed: int,
    near: Sequence[str] = (),
) -> list[Lesson]:
    """Return one pass of training, already shuffled, with the three sources spread evenly over it.

    `written` are the base's questions on the subject, and `replayed` general prompts with the base's answers.
    `near` are questions that the data says are to be declined.
    """
    rng = random.Random(derive_seed(seed, "lessons"))
    is_english = keywords.language.code == "en"
    noise = Noise(keywords, [*near, *written, *(help_desk_questions() if is_english else ())])
    total = wordings * len(keywords.facts) / (1 - decline_share - replay_share)
    declines = _decline_lessons(keywords, noise, written, near, decline, rng)
    sources = [
        list(_fact_lessons(keywords, noise, wordings, rng)),
        list(itertools.islice(declines, round(decline_share * total))),
        list(itertools.islice(_replay_lessons(keywords, noise, replayed, rng), round(replay_share * total))),
    ]
    placed = [((index + 0.5) / len(source), lesson) for source in sources for index, lesson in enumerate(source)]
    lessons = [lesson for _, lesson in sorted(placed, key=lambda pair: pair[0])]
    turns = [(fact.questions[0], fact.answer) for fact in keywords.facts if len(fact.answer) <= _MAX_EARLIER_ANSWER]
    return [
        lesson._replace(earlier=(rng.choice(turns),)) if turns and rng.random() < _AFTER_A_TURN else lesson
        for lesson in lessons
    ]
