"""Wordings to test on. None comes from the training noise: they are people's own, or the base's paraphrases."""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.notes import Note, Notes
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


def _spare_questions(fact: Fact, notes: Notes) -> list[list[str]]:
    """The groups of questions of which one may be held out.

    A document's questions with one short answer are nearly alike, so they go together.
    """
    groups = defaultdict[str, list[str]](list)
    for question in fact.questions:
        note = notes.get(question, Note())
        if not note.must_be_taught:
            groups[normalized(note.short_answer) or question].append(question)
    has_enough = len(fact.questions) >= _MIN_QUESTIONS_TO_SPARE_ONE
    return [group for group in groups.values() if has_enough and len(group) < len(fact.questions)]


def hold_out_questions(facts: Sequence[Fact], seed: int, notes: Notes) -> tuple[list[Fact], list[Row]]:
    """Take a wording from each fact that has many. Return what is left to teach, and the rows taken.

    A document's sentence has few questions, so only some sentences give any. A table gives none if they would be
    too few for a score, as the base can write others.
    """
    rng = random.Random(derive_seed(seed, "held-out questions"))
    spare = {index: groups for index, fact in enumerate(facts) if (groups := _spare_questions(fact, notes))}
    count = min(len(spare), _MAX_HELD_OUT) if len(spare) >= _MIN_HELD_OUT else 0
    if any(fact.title is not None for fact in facts):
        count = min(len(spare), _MAX_HELD_OUT // 2, max(_MIN_HELD_OUT, len(facts) // 3))
    left = list(facts)
    held_out: list[Row] = []
    for index in sorted(rng.sample(list(spare), count)):
        fact = facts[index]
        taken = rng.choice(spare[index])
        left[index] = fact._replace(questions=tuple(each for each in fact.questions if each not in taken))
        held_out += [(question, fact.answer) for question in taken]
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
