"""CoNLL columns: a line for each word, with its tag last, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterator

from shoestring.data.entities import TAG
from shoestring.data.readers.files import LONGEST_RECORD, TextFile
from shoestring.data.readers.formats.containers import Row
from shoestring.data.readers.layouts.entities import unknown_tag
from shoestring.data.readers.options import BYTES_PER_VALUE, ReaderOptions
from shoestring.data.readers.records import BadRecord

SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_HEADER = re.compile(r"(ner[ _-]?)?(tags?|labels?)|ner|entity", re.IGNORECASE)
_SAMPLED = 100  # lines


def _fields(line: str) -> list[str]:
    """Only tabs and plain spaces part them, as a word may be any other kind of space."""
    fields = (field.strip(" \n\ufeff") for field in line.split("\t" if "\t" in line.rstrip() else " "))
    return [field.rstrip("\t") for field in fields if field.strip("\t")]


def _is_comment(line: str, fields: list[str]) -> bool:
    return fields[0] == "-DOCSTART-" or (line.startswith("#") and "\t" not in line and not TAG.fullmatch(fields[-1]))


def is_conll(file: TextFile) -> bool:
    """Whether most of its first lines end in a tag, and hold no more than a word."""
    lines = itertools.islice(next(file.chunks(2**14), "").split("\n"), _SAMPLED)
    found = [fields for line in lines if (fields := _fields(line)) and not _is_comment(line, fields)]
    tagged = [fields for fields in found if len(fields) > 1 and TAG.fullmatch(fields[-1]) and " " not in fields[-1]]
    return 2 * len(tagged) > len(found)


def conll_rows(file: TextFile, reading: ReaderOptions) -> Iterator[Row]:
    """A sentence's place is its first line, or the line that is wrong."""
    words: list[str] = []
    tags: list[str] = []
    place = ""
    bad: Row | None = None
    with file.open() as text:
        lines = iter(lambda: text.readline(LONGEST_RECORD), "")
        for number, line in enumerate(itertools.chain(lines, [""]), 1):
            if not (fields := _fields(line)):
                if bad or words:
                    yield bad or (place, {"tokens": words, "tags": tags})
                words = []
                tags = []
                bad = None
                continue
            if _is_comment(line, fields) or (number == 1 and _HEADER.fullmatch(fields[-1])):
                continue
            place = place if words else f"line {number}"
            if reading.needs_answers and not bad:
                if len(fields) == 1:
                    bad = f"line {number}", BadRecord(f"{fields[0]!r} has no tag", "Write the word, a tab and its tag.")
                elif not TAG.fullmatch(fields[-1]):
                    bad = f"line {number}", unknown_tag(fields[-1])
            words.append(fields[0])
            tags.append(fields[-1])
            reading.require_memory(2 * BYTES_PER_VALUE * len(words), f"{file.path}, {place}")
