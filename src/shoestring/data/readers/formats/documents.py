"""The text of PDF, Word and HTML files. Each is read whole."""

import contextlib
import functools
import io
import logging
import re
import zipfile
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from shoestring.data.readers.files import open_bytes, stamp
from shoestring.data.readers.records import NotData
from shoestring.errors import InputError
from shoestring.extras import need
from shoestring.settings.units import counted

Format = Literal["pdf", "docx", "html"]
LIBRARIES: dict[Format, str] = {"pdf": "pypdf", "docx": "docx", "html": "bs4"}
_LARGEST = 200_000_000  # bytes, unpacked
# Of memory, for each byte of the file as it is unpacked. These are estimates.
_BYTES_PER_BYTE: dict[Format, int] = {"pdf": 12, "docx": 20, "html": 80}
_UNSEEN = ("script", "style", "template", "noscript", "svg", "head")
_PARAGRAPHS = ("p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "table", "ul", "ol", "dl", "figure")
_LINES = ("div", "br", "li", "tr", "dt", "dd", "section", "article", "header", "footer", "nav", "caption", "hr")


class Extracted(NamedTuple):
    text: str
    remark: str = ""  # on what is left out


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


def _pdf(library: Any, content: bytes, path: str) -> Extracted:
    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it reports every oddity that it has mended
    pages = [page.extract_text().strip() for page in library.PdfReader(io.BytesIO(content)).pages]
    if not any(pages):
        raise NotData(path, "a PDF without text, such as a scan", "Run it through OCR first.")
    empty = pages.count("")
    remark = f"nothing was read from {counted(empty, 'page')} without text, which may be scans" if empty else ""
    return Extracted("\n\n".join(filter(None, pages)), remark)


def _word_blocks(container: Any) -> Iterator[str]:
    for block in container.iter_inner_content():
        if hasattr(block, "rows"):
            yield "\n".join("\t".join(" ".join(_word_blocks(cell)) for cell in row.cells) for row in block.rows)
        elif block.text.strip():
            yield block.text


def _docx(library: Any, content: bytes, _path: str) -> Extracted:
    document = library.Document(io.BytesIO(content))
    marks = {
        "tracked insertions": "ins",
        "footnotes": "footnoteReference",
        "text boxes": "txbxContent",
        "fields": "sdt",
    }
    lost = [name for name, tag in marks.items() if document.element.xpath(f"//w:{tag}")]
    return Extracted("\n\n".join(_word_blocks(document)), f"its {' and '.join(lost)} are not read" if lost else "")


def _html(library: Any, content: bytes, _path: str) -> Extracted:
    """The tags decide where lines end. Meanwhile, 0 marks a line's end, 1 a paragraph's, and 2 a space that stays."""
    page = library.BeautifulSoup(content, "html.parser")
    for tag in page(_UNSEEN):
        tag.decompose()
    parts = []
    open_tags: list[tuple[Any, str]] = [(iter(page.children), "")]
    while open_tags:
        node = next(open_tags[-1][0], None)
        if node is None:
            parts.append(open_tags.pop()[1])
        elif node.name == "pre":
            parts.append("\1" + node.get_text().replace("\r\n", "\n").strip("\n").replace(" ", "\2") + "\1")
        elif node.name:
            mark = "\1" if node.name in _PARAGRAPHS else "\0" if node.name in _LINES else ""
            parts.append("\t" if node.name in ("td", "th") else mark)
            open_tags.append((iter(node.children), mark))
        elif type(node) is library.NavigableString:
            parts.append(re.sub(r"[ \t\r\n]+", " ", node))
    text = re.sub(r"[\0\1 \t]+", _gap, "".join(parts))
    return Extracted(text.replace("\2", " ").strip())


def _gap(marks: re.Match[str]) -> str:
    return next(gap for mark, gap in (("\1", "\n\n"), ("\0", "\n"), ("\t", "\t"), (" ", " ")) if mark in marks[0])


@functools.lru_cache(maxsize=1)
def _extract(path: str, kind: Format, _stamp: object) -> Extracted:
    library = need(LIBRARIES[kind], f"reading {path}")
    with _naming_damage(path, kind):
        text, remark = {"pdf": _pdf, "docx": _docx, "html": _html}[kind](library, _content(path), path)
    return Extracted(text.encode(errors="replace").decode() + "\n", remark)


def extract(path: str, kind: Format) -> Extracted:
    return _extract(path, kind, stamp(path))
