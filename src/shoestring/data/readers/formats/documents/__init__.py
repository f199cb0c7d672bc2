"""The text of PDF, Word and HTML files. Each is read whole."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shoestring.data.readers.files import open_bytes, stamp
from shoestring.data.readers.formats.documents import html, pdf, word
from shoestring.data.readers.records import NotData
from shoestring.errors import InputError
from shoestring.extras import need

Format = Literal["pdf", "docx", "html"]
LIBRARIES: dict[Format, str] = {"pdf": "pypdf", "docx": "docx", "html": "bs4"}
_LARGEST = 200_000_000  # bytes, unpacked
# Of memory, for each byte of the file as it is unpacked. These are estimates.
_BYTES_PER_BYTE: dict[Format, int] = {"pdf": 12, "docx": 20, "html": 80}


class Extracted(NamedTuple):
    text: str
    remark: str = ""  # on what is left out
    headings: frozenset[str] = frozenset()  # the lines that the file marks as such


def format_of(suffix: str, head: bytes) -> Format | None:
    if head.startswith(b"%PDF-"):
        return "pdf"
    if head.startswith(b"PK\x03\x04") and (suffix == ".docx" or (suffix != ".xlsx" and b"word/" in head)):
        return "docx"
    return "html" if suffix in (".html", ".htm", ".xhtml") else None


@contextlib.contextmanager
def _naming_damage(path: str, kind: Format) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:  # each library has many errors of its own
        fix = f"Its reader says: {type(error).__name__}: {error}. Save it again, without a password."
        raise NotData(path, f"a damaged or locked {kind.upper()} file", fix) from None


def _content(path: str) -> bytes:
    with open_bytes(path) as file:
        return file.read(_LARGEST + 1)


def memory_bytes(path: str, kind: Format) -> int:
    """What reading it takes. Refuses one that is too large for any budget."""
    with open_bytes(path) as file, _naming_damage(path, kind):
        if kind == "docx":
            with zipfile.ZipFile(file) as archive:
                size = sum(part.file_size for part in archive.infolist())
        else:
            size = sum(map(len, iter(functools.partial(file.read, 2**20), b"")))
    if size > _LARGEST:
        raise NotData(path, f"a document of over {_LARGEST // 10**6} MB", "Split it, or save it as text.")
    return _BYTES_PER_BYTE[kind] * size


@functools.lru_cache(maxsize=1)
def _extract(path: str, kind: Format, _stamp: object) -> Extracted:
    library = need(LIBRARIES[kind], f"reading {path}")
    with _naming_damage(path, kind):
        text, remark, headings = {"pdf": pdf.read, "docx": word.read, "html": html.read}[kind](
            library, _content(path), path
        )
    return Extracted(
        text.encode(errors="replace").decode() + "\n", remark, frozenset(" ".join(each.split()) for each in headings)
    )


def extract(path: str, kind: Format) -> Extracted:
    return _extract(path, kind, stamp(path))
