"""Questions on a table's subject that it does not answer."""

import random
from collections.abc import Sequence

from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.table import Fact
from shoestring.data.facts.words import join_words, normalized, split_words
from shoestring.randomness import derive_seed

MAX_COVERAGE = 0.22  # a question that covers more of a fact may be a wording of it
_LISTED = 8  # questions in a prompt
_WRITTEN_A_PROMPT = 16  # these share the prompt's tokens
_MAX_WORDS = 20


def list_prompts(facts: Sequence[Fact], count: int, seed: int) -> list[str]:
    """Return `count` lists of the table's questions. The base continues each, as plain text, for one line."""
    prompts: list[str] = []
    rng = random.Random(derive_seed(seed, "lists"))
    while len(prompts) < count:
        listed = [rng.choice(fact.questions) for fact in rng.sample(facts, min(_LISTED, len(facts)))]
        lines = "".join(f"- {' '.join(question.split())}\n" for question in listed)
        prompts += [f"FAQ\n\n{lines}-"] * _WRITTEN_A_PROMPT
    return prompts[:count]


def clean_questions(written: Sequence[str]) -> list[str]:
    """Return the first line of each text, except for repeats and lines of the wrong length for a question."""
    lines = (text.strip().partition("\n")[0].strip() for text in written)
    usable = (line for line in lines if 3 <= len(split_words(line)) <= _MAX_WORDS and "\ufffd" not in line)
    questions: dict[str, str] = {}
    for line in usable:
        questions.setdefault(normalized(line), line)
    return list(questions.values())


def unanswered(questions: Sequence[str], keywords: Keywords) -> list[str]:
    """Return those questions that are far from every fact."""
    return [question for question in questions if keywords.of(question) and keywords.coverage(question) < MAX_COVERAGE]


def with_other_subject(question: str, keywords: Keywords, foreign_words: Sequence[str], rng: random.Random) -> str:
    """Swap a question's keywords for foreign words, the most telling first, until no fact answers it."""
    words = split_words(question)
    places = [index for index, word in enumerate(words) if keywords.is_key(word)]
    for index in sorted(places, key=lambda index: -keywords.weight(words[index])):
        words[index] = rng.choice(foreign_words)
        text = join_words(words)
        if keywords.coverage(text) < MAX_COVERAGE or keywords.lacks_subject(text):
            break
    return join_words(words)
