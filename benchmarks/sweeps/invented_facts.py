"""Two tables of 40 random facts. They are harder to learn than examples/faq.csv, as their questions are so alike."""

import csv
import random
from pathlib import Path


def _tables() -> dict[str, list[tuple[str, str]]]:
    chance = random.Random(1)

    def name(syllables: int) -> str:
        return "".join(chance.choice("bdfgklmnprstvz") + chance.choice("aeiou") for _ in range(syllables)).capitalize()

    countries = []
    for _ in range(10):
        land = f"{name(2)}nia"
        countries += [
            (f"What is the capital of {land}?", f"The capital of {land} is {name(3)}."),
            (f"Who founded {land}?", f"{name(2)} {name(3)} founded it in {chance.randint(1200, 1900)}."),
            (f"What currency does {land} use?", f"It uses the {name(2).lower()}."),
            (f"How many people live in {land}?", f"About {chance.randint(11, 990)} thousand people."),
        ]
    codes = [
        (f"What is the door code of the {name(2)} office?", f"The code is {chance.randint(1000, 9999)}.")
        for _ in range(40)
    ]
    return {"countries": countries, "codes": codes}


TABLES = _tables()


def write_table(name: str, path: Path) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer"), *TABLES[name]])
    return path
