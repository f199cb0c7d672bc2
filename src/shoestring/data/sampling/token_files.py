"""Streams of token ids on disk, written so that tokenizing can go on after a kill."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from shoestring.data.sampling.batches import Overlong, Sample, Samples, spread_indices
from shoestring.data.scan import TextChunk
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.system.files import read_json, sync, write_json

_GROUP = 64 * 1024  # characters tokenized at once; the tokenizer needs some hundred bytes for each
_JOURNAL_EVERY = 3.0  # seconds


class Preprocessor(Protocol):
    """How pieces of data become a file of tokens, and that file samples."""

    dtype: np.dtype[np.unsignedinteger]
    cache_key: tuple[object, ...]  # all that the file's content depends on, beside the data

    def encode(self, pieces: Sequence[TextChunk], /) -> Iterable[list[int]]: ...

    def open(self, path: Path) -> Samples: ...


class TextPreprocessor:
    def __init__(self, tokenizer: Tokenizer, seq: int) -> None:
        self._tokenizer = tokenizer
        self._seq = seq
        self.dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
        self.cache_key: tuple[object, ...] = (tokenizer.fingerprint,)

    def encode(self, pieces: Sequence[TextChunk]) -> Iterable[list[int]]:
        start = self._tokenizer.start
        end = [self._tokenizer.end_id]
        for piece, ids in zip(pieces, self._tokenizer.encode_pieces(pieces), strict=True):
            yield piece.starts * start + ids + piece.ends * end

    def open(self, path: Path) -> "TextTokens":
        return TextTokens(path, self.dtype, self._seq)


class TextTokens:
    """Documents end to end, cut into windows."""

    def __init__(self, path: Path, dtype: np.dtype[np.unsignedinteger], seq: int) -> None:
        self.path = path
        self._type = dtype
        self.longest = seq
        self.overlong = Overlong()
        self.tokens = path.stat().st_size // dtype.itemsize
        self.samples = self.tokens // seq or min(1, self.tokens)

    def read(self, start: int, count: int) -> np.ndarray:
        """The file is a ring: it ends with an end token, which thus also comes before its first text."""
        start %= self.tokens
        ids = np.fromfile(self.path, self._type, min(count, self.tokens - start), offset=start * self._type.itemsize)
        return ids if len(ids) == count else np.concatenate([ids, self.read(0, count - len(ids))])

    def sample(self, index: int, key: int) -> Sample:
        if self.tokens <= self.longest:  # all of it, from its beginning
            return Sample.of(self.read(-1, self.tokens + 1))
        return Sample.of(self.read(key % self.tokens + index * self.longest, self.longest + 1))  # cut anew each epoch

    def spread(self, share: float) -> Iterator[Sample]:
        seq = self.longest
        total = -(-self.tokens // self.longest)
        for index in spread_indices(total, total if share == 1 else round(share * self.tokens) // seq):
            yield Sample.of(self.read(index * seq - 1, min(seq, self.tokens - index * seq) + 1))


def _groups(pieces: Iterable[tuple[str, TextChunk]]) -> Iterator[list[tuple[str, TextChunk]]]:
    group = []
    size = 0
    for name, piece in pieces:
        group.append((name, piece))
        size += len(piece.text) + 16
        if size >= _GROUP:
            yield group
            group = []
            size = 0
    if group:
        yield group


def write_token_files(
    folder: Path, names: Sequence[str], pieces: Iterable[tuple[str, TextChunk]], preprocessor: Preprocessor
) -> None:
    """Tokenize each piece into the file that it is paired with, from where an earlier call was cut off."""
    journal_path = folder / "journal.json"
    paths = [folder / name for name in names]
    journal = read_json(journal_path) or {}
    sizes = journal.get("sizes", {})
    intact = list(sizes) == list(names) and all(p.exists() and p.stat().st_size >= sizes[p.name] for p in paths)
    done = journal["pieces"] if intact else 0
    noted = time.monotonic()
    if not intact:
        journal_path.unlink(missing_ok=True)
    for path in paths:
        with path.open("ab") as file:
            file.truncate(sizes[path.name] if intact else 0)
    for group in _groups(itertools.islice(pieces, done, None)):
        streams: dict[str, list[int]] = {}
        for (name, _), ids in zip(group, preprocessor.encode([piece for _, piece in group]), strict=True):
            streams.setdefault(name, []).extend(ids)
        for name, ids in streams.items():
            with (folder / name).open("ab") as file:
                file.write(np.array(ids, preprocessor.dtype).tobytes())
        done += len(group)
        if time.monotonic() - noted > _JOURNAL_EVERY:
            for path in paths:
                sync(path)
            write_json(journal_path, {"pieces": done, "sizes": {p.name: p.stat().st_size for p in paths}})
            noted = time.monotonic()
    for path in paths:
        sync(path)
    journal_path.unlink(missing_ok=True)
