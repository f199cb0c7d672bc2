"""Telling text from other files, and which encoding it is in."""

import codecs
import re

from shoestring.data.readers.files import TextFile, open_bytes
from shoestring.data.readers.records import NotData
from shoestring.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(rb"[\x00-\x07\x0e-\x19\x1c-\x1f]")
_SAMPLE = 64 * 1024
UTF8 = "utf-8-sig"


def binary(path: str) -> NotData:
    return NotData(path, "binary, not text", "Save it as text, JSONL, CSV, xlsx or Parquet.")


def declared_encoding(path: str, head: bytes) -> str:
    """What the start of the file shows; UTF-8 if it shows nothing else."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for encoding, low, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if high.count(0) > 0.6 * len(high) and len(_CONTROL.findall(low)) < 0.05 * len(low):
            return encoding
    if b"\0" in head or head.startswith(b"%PDF-") or len(_CONTROL.findall(head)) > 2 + 0.02 * len(head):
        raise binary(path)
    return UTF8


def guess_encoding(path: str) -> str:
    """For a file that has failed as UTF-8."""
    from charset_normalizer import from_bytes

    sample = bytearray()
    number = 1
    first_bad = 0
    with open_bytes(path) as file:
        while (line := file.readline(_SAMPLE)) and (len(sample) < _SAMPLE or not first_bad):
            if not line.isascii():
                if len(sample) < _SAMPLE:
                    sample += line
                if not first_bad and len(line) < _SAMPLE and line.decode(errors="ignore").encode() != line:
                    first_bad = number
            number += line.endswith(b"\n")
    as_utf8 = sample.decode(errors="replace")
    broken = as_utf8.count("\ufffd")
    beyond_ascii = sum(not character.isascii() for character in as_utf8)
    if beyond_ascii >= 2 * broken:  # any other encoding would garble the sound characters
        raise InputError(
            f"{path}, line {first_bad or number}: the file is UTF-8, but bytes here are not.\n"
            "Repair that line, or save the file again as UTF-8."
        )
    # The single-byte Latin pages look alike to a detector, and Windows-1252 is by far the most common.
    runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    if runs < 0.2 * beyond_ascii and not re.search(rb"[\x81\x8d\x8f\x90\x9d]|[a-z][\xb1\xb3\xb9\xbe][a-z]", sample):
        return "cp1252"
    best = from_bytes(bytes(sample)).best()
    if best is None:
        raise binary(path)
    return best.encoding


def read_text(path: str) -> str:
    """A whole file."""
    with open_bytes(path) as file:
        encoding = declared_encoding(path, file.read(8192))
    try:
        return "".join(TextFile(path, encoding).chunks(2**16))
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8.\nSave it again as UTF-8.") from None
