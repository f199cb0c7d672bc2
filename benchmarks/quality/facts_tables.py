"""The tables on which the defaults for facts were chosen.

Each is written as NAME.csv, NAME_reworded.csv and NAME_unanswered.csv. The shop's and the gym's rows and rewordings,
and all the answers, are model-written. Only Banking77's questions (Casanueva et al. 2020) are people's own.
"""

import argparse
import csv
import random
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from shoestring.data.facts.lookup import Lookup

TEXTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


class Table(NamedTuple):
    rows: list[tuple[str, str]]
    reworded: list[tuple[str, str]]
    unanswered: list[str]


def _by_intent(path: Path) -> dict[str, list[str]]:
    questions = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            questions[row["category"]].append(row["text"].strip())
    return questions


def _most_typical(questions: list[str]) -> str:
    lookup = Lookup(questions)
    short = [question for question in questions if len(question.split()) <= 12]
    return max(short, key=lambda question: lookup.similarities(question).sum())


def banking(folder: Path) -> Table:
    """40 intents, each with its most typical training question and five test questions."""
    train = _by_intent(folder / "banking77_train.csv")
    test = _by_intent(folder / "banking77_test.csv")
    answers = TEXTS["banking"]["answers"]
    rng = random.Random(0)
    return Table(
        [(_most_typical(train[intent]), answer) for intent, answer in answers.items()],
        [(question, answer) for intent, answer in answers.items() for question in rng.sample(test[intent], 5)],
        [question for intent in TEXTS["banking"]["unanswered"] for question in rng.sample(test[intent], 5)],
    )


def model_written(name: str) -> Table:
    rows = [line.split(" | ") for line in TEXTS[name]["rows"].splitlines()]
    return Table(
        [(question, answer) for question, answer, *_ in rows],
        [(wording, answer) for _, answer, *wordings in rows for wording in wordings],
        TEXTS[name]["unanswered"].splitlines(),
    )


def codes() -> Table:
    """40 questions that differ in one word, whose answers are random codes and times."""
    rng = random.Random(0)
    table = Table([], [], [])
    for place in TEXTS["codes"]["places"].split():
        code = f"The code is {rng.randrange(1000, 10000)}."
        time = f"It opens at {rng.randrange(5, 12)}:{rng.randrange(60):02}."
        table.rows.extend([(f"What is the door code of the {place}?", code), (f"When does the {place} open?", time)])
        table.reworded.extend([(f"i need the code to get into the {place}", code), (f"{place} opening time?", time)])
    for place in TEXTS["codes"]["other_places"].split():
        table.unanswered.extend([f"What is the door code of the {place}?", f"When does the {place} open?"])
    return table


def _write(path: Path, rows: list[tuple[str, str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--banking77", type=Path, help="the folder of banking77_train.csv and banking77_test.csv")
    options = parser.parse_args()
    tables = {"shop": model_written("shop"), "gym_es": model_written("gym_es"), "codes": codes()}
    if options.banking77:
        tables["banking"] = banking(options.banking77)
    options.out.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        _write(options.out / f"{name}.csv", table.rows)
        _write(options.out / f"{name}_reworded.csv", table.reworded)
        _write(options.out / f"{name}_unanswered.csv", [(question, "") for question in table.unanswered])


if __name__ == "__main__":
    main()
