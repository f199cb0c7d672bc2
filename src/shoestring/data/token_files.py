"""Streams of token ids on disk, written so that tokenizing can go on after a kill."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from shoestring.data.survey import Piece
from shoestring.data.tokenizer import Tokenizer
from shoestring.runs.files import read_json, sync, write_json

_GROUP = 64 * 1024  # characters tokenized at once; the tokenizer needs some hundred bytes for each
_JOURNAL_EVERY = 3.0  # seconds


def id_type(tokenizer: Tokenizer) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")


class TokenFile:
    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        self.path, self._type = path, id_type(tokenizer)
        self.count = path.stat().st_size // self._type.itemsize

    def read(self, start: int, count: int) -> np.ndarray:
        """The file is a ring: it ends with an end token, which thus also comes before its first text."""
        start %= self.count
        ids = np.fromfile(self.path, self._type, min(count, self.count - start), offset=start * self._type.itemsize)
        return ids if len(ids) == count else np.concatenate([ids, self.read(0, count - len(ids))])


def _groups(pieces: Iterable[tuple[str, Piece]]) -> Iterator[list[tuple[str, Piece]]]:
    group, size = [], 0
    for name, piece in pieces:
        group.append((name, piece))
        size += len(piece.text) + 16
        if size >= _GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group


def write_token_files(
    folder: Path, names: Sequence[str], pieces: Iterable[tuple[str, Piece]], tokenizer: Tokenizer
) -> None:
    """Tokenize each piece into the file that it is paired with, from where an earlier call was cut off."""
    journal_path, paths = folder / "journal.json", [folder / name for name in names]
    journal = read_json(journal_path) or {}
    sizes = journal.get("sizes", {})
    intact = list(sizes) == list(names) and all(p.exists() and p.stat().st_size >= sizes[p.name] for p in paths)
    done, noted = journal["pieces"] if intact else 0, time.monotonic()
    if not intact:
        journal_path.unlink(missing_ok=True)
    for path in paths:
        with path.open("ab") as file:
            file.truncate(sizes[path.name] if intact else 0)
    for group in _groups(itertools.islice(pieces, done, None)):
        streams: dict[str, list[int]] = {}
        for (name, piece), ids in zip(group, tokenizer.encode_pieces([p for _, p in group]), strict=True):
            streams.setdefault(name, []).extend(ids + piece.ends * [tokenizer.end_id])
        for name, ids in streams.items():
            with (folder / name).open("ab") as file:
                file.write(np.array(ids, id_type(tokenizer)).tobytes())
        done += len(group)
        if time.monotonic() - noted > _JOURNAL_EVERY:
            for path in paths:
                sync(path)
            write_json(journal_path, {"pieces": done, "sizes": {p.name: p.stat().st_size for p in paths}})
            noted = time.monotonic()
    for path in paths:
        sync(path)
    journal_path.unlink(missing_ok=True)
