"""Wordings to test on. None comes from the training noise: they are people's own, or the base's paraphrases."""

import random
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.lookup import Lookup
from shoestring.data.facts.table import Fact, Row
from shoestring.data.facts.words import normalized, split_words
from shoestring.randomness import derive_seed

_MIN_QUESTIONS_TO_SPARE_ONE = 4
_MIN_HELD_OUT = 20
_MAX_HELD_OUT = 200
_PARAPHRASES = 240
_MAX_PARAPHRASES_A_FACT = 12
_PARAPHRASES_A_QUESTION = 3  # these share the prompt's tokens
# A fifth of people's wordings in Banking77 keep all the keywords of the table's question. Most of a small model's do.
_EASY_TO_HARD = 1 / 4


class ParaphrasePrompt(NamedTuple):
    fact: int
    question: str
    text: str  # the base continues this, as plain text, up to a quotation mark or the end of the line


def hold_out_questions(facts: Sequence[Fact], seed: int) -> tuple[list[Fact], list[Row]]:
    """Take one question from each fact that has many. Return what is left to teach, and the rows taken.

    Nothing is taken if that would give too few rows for a score.
    """
    rng = random.Random(derive_seed(seed, "held-out questions"))
    rich = [index for index, fact in enumerate(facts) if len(fact.questions) >= _MIN_QUESTIONS_TO_SPARE_ONE]
    left = list(facts)
    held_out = []
    for index in sorted(rng.sample(rich, min(len(rich), _MAX_HELD_OUT))) if len(rich) >= _MIN_HELD_OUT else ():
        questions, answer = facts[index]
        taken = rng.choice(questions)
        left[index] = Fact(tuple(question for question in questions if question != taken), answer)
        held_out.append((taken, answer))
    return left, held_out


def paraphrase_prompts(facts: Sequence[Fact], seed: int) -> list[ParaphrasePrompt]:
    rng = random.Random(derive_seed(seed, "paraphrases"))
    order = rng.sample(range(len(facts)), len(facts)) * (_MAX_PARAPHRASES_A_FACT // _PARAPHRASES_A_QUESTION)
    prompts = []
    for index in sorted(order[: _PARAPHRASES // _PARAPHRASES_A_QUESTION]):
        question = " ".join(rng.choice(facts[index].questions).split())
        text = f'Here are five ways to ask "{question}" with the same meaning:\n\n1. "{question}"\n2. "'
        prompts += [ParaphrasePrompt(index, question, text)] * _PARAPHRASES_A_QUESTION
    return prompts


def unseen_rows(
    prompts: Sequence[ParaphrasePrompt], written: Sequence[str], keywords: Keywords, trained: Collection[str]
) -> list[Row]:
    """Choose from what the base wrote for each prompt. `trained` are all the prompts that the run trains on.

    The choice does not depend on what the lookup or the tuned model answers.
    """
    seen = {normalized(prompt) for prompt in trained}
    hard: list[Row] = []
    easy: list[Row] = []
    for prompt, text in zip(prompts, written, strict=True):
        wording = re.split('["\n]', text)[0].strip()
        if normalized(wording) in seen or len(split_words(wording)) < 2 or keywords.lacks_subject(wording):
            continue
        seen.add(normalized(wording))
        keeps_keywords = keywords.terms(keywords.of(prompt.question)) <= keywords.terms(keywords.of(wording))
        (easy if keeps_keywords else hard).append((wording, keywords.facts[prompt.fact].answer))
    count = min(len(easy), round(_EASY_TO_HARD * len(hard)))
    return hard + [easy[index * len(easy) // count] for index in range(count)]


def lookup_answers(facts: Sequence[Fact], questions: Sequence[str]) -> list[str | None]:
    """Return what a keyword lookup in the table answers to each question."""
    rows = [(question, fact.answer) for fact in facts for question in fact.questions]
    lookup = Lookup([question for question, _ in rows])
    return [None if index is None else rows[index][1] for index in map(lookup.nearest, questions)]
