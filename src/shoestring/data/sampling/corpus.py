"""The token cache: training data in shards, each tokenized only once a run needs it.

The text is dealt to the shards in blocks, like cards, so that each is a sample of all the files. What a
shard holds depends on the data and the tokenizer alone, never on how many have been prepared.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import PositiveInt

from shoestring.data import OnProgress
from shoestring.data.readers.sources import CACHE_TAG
from shoestring.data.sampling.batches import Samples
from shoestring.data.sampling.token_files import Preprocessor, write_token_files
from shoestring.data.scan import DatasetScan, Part, TextChunk
from shoestring.data.tokenizers.tokenizer import Tokenizer, read_tokenizer, train_bpe
from shoestring.errors import InputError
from shoestring.randomness import derive_seed
from shoestring.runs import formats
from shoestring.runs.stored import Damaged, from_json
from shoestring.settings.schema import HELD_OUT
from shoestring.system.files import read_json, without_length_limit, write_json, write_text
from shoestring.system.uncached import checksum

BLOCK, SHARD = 128 * 1024, 16 * 2**20  # characters
_VALIDATION = "validation.tokens"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Texts:
    train: DatasetScan
    val: DatasetScan | None  # None when validation is held out of `train`
    share: float = HELD_OUT  # that is then held out

    @property
    def validates_on_taught(self) -> bool:
        return self.val is not None and self.val.fingerprint == self.train.fingerprint

    @property
    def fingerprint(self) -> str:
        if self.val is not None:
            return f"{self.train.fingerprint}-{self.val.fingerprint}"
        return self.train.fingerprint + ("" if self.share == HELD_OUT else f"-{self.share}")

    def parts(self, sources: Sequence[int | None]) -> list[Part]:
        """The text and the conversations of each of these sources, as far as there are any."""
        parts = (Part(is_chat, source) for source in sources for is_chat in (False, True))
        return [
            p for p in parts if self.train.size(p) or (self.val and not p.source and self.val.size(Part(p.is_chat)))
        ]


def _entry_path(cache: Path, kind: str, *labels: object) -> Path:
    return without_length_limit(cache) / f"{kind}-{derive_seed(formats.TOKENS, *labels):016x}"


def _tokens_key(fingerprint: str, part: Part, preprocessor: Preprocessor) -> tuple[object, ...]:
    return fingerprint, *preprocessor.cache_key, *([] if part == Part() else part)


def stored_samples(cache: Path, fingerprint: str, part: Part, preprocessor: Preprocessor) -> list[Samples]:
    """The validation file and the first shard of a corpus, as far as they are there and sound. Nothing is written."""
    folder = _entry_path(cache, "tokens", *_tokens_key(fingerprint, part, preprocessor))
    checksums = (read_json(folder / "index.json") or {}).get("files", {})
    paths = (folder / _VALIDATION, folder / Corpus._name(0))
    return [preprocessor.open(path) for path in paths if path.is_file() and checksum(path) == checksums.get(path.name)]


@dataclass(frozen=True)
class _Index:
    format: int
    files: dict[str, str]  # their checksums, by name
    shards: PositiveInt


def _entry(cache: Path, kind: str, *labels: object) -> Path:
    """A folder in the cache. The tag goes there and not on the cache, which may hold the user's files too."""
    folder = _entry_path(cache, kind, *labels)
    if not (folder / CACHE_TAG).exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, FileExistsError, PermissionError) as error:
            raise InputError(f"cannot write to {cache}: {error.strerror}.\nChoose another --cache.") from None
        (folder / CACHE_TAG).write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
    return folder


def cached_bpe(cache: Path, texts: Texts, vocab: int, progress: OnProgress, kind: str = "bpe") -> Tokenizer:
    is_held_out = texts.val is None
    path = (
        _entry(cache, kind, texts.fingerprint if is_held_out else texts.train.fingerprint, is_held_out, vocab)
        / "tokenizer.json"
    )
    with FileLock(path.with_name(".lock")):
        if read_json(path) is None:
            progress("Training the tokenizer", 0, 0)
            write_text(path, train_bpe(texts.train.pieces(), texts.train.characters, vocab, kind).json)
    return read_tokenizer(path)


class Corpus:
    """One part of the data."""

    def __init__(
        self,
        cache: Path,
        fingerprint: str,
        part: Part,
        preprocessor: Preprocessor,
        texts: Callable[[], Texts],
        progress: OnProgress,
    ) -> None:
        """`texts` is called only if something is missing from the cache."""
        self.folder = _entry(cache, "tokens", *_tokens_key(fingerprint, part, preprocessor))
        self.part = part
        self._preprocessor = preprocessor
        self._texts = texts
        self._progress = progress
        self.shards: list[Samples] = []
        self.validation = self._files([_VALIDATION, self._name(0)])[0]
        self._extend(1)

    @staticmethod
    def _name(shard: int) -> str:
        return f"train-{shard:05}.tokens"

    @property
    def is_complete(self) -> bool:
        return len(self.shards) == self.shard_count

    @property
    def samples(self) -> int:
        """In an epoch: exact once the corpus is complete, and an estimate until then."""
        return sum(shard.samples for shard in self.shards) * self.shard_count // len(self.shards)

    def prepare(self, samples: float) -> None:
        """Tokenize enough for that many samples, or all that there is."""
        while not self.is_complete and (have := sum(shard.samples for shard in self.shards)) < samples:
            estimate = min(self.shard_count, len(self.shards) * samples / max(have, 1))
            self._extend(max(len(self.shards) + 1, math.ceil(estimate)))

    def _extend(self, count: int) -> None:
        self.shards += self._files([self._name(shard) for shard in range(len(self.shards), count)])

    def _files(self, names: list[str]) -> list[Samples]:
        index_path = self.folder / "index.json"
        with FileLock(self.folder / ".lock"):
            try:
                index = from_json(_Index, read_json(index_path))
            except Damaged:
                index = _Index(formats.TOKENS, {}, 1)
            if missing := [name for name in names if not self._is_sound(name, index.files.get(name))]:
                texts = self._texts()
                shards = max(1, math.ceil(texts.train.size(self.part) / SHARD))
                write_token_files(self.folder, missing, self._deal(texts, shards, missing), self._preprocessor)
                index = _Index(
                    index.format, index.files | {name: checksum(self.folder / name) for name in missing}, shards
                )
                write_json(index_path, asdict(index))
        self.shard_count: int = index.shards
        return [self._preprocessor.open(self.folder / name) for name in names]

    def _is_sound(self, name: str, expected: str | None) -> bool:
        path = self.folder / name
        sound = expected is not None and path.exists() and checksum(path) == expected
        if expected and not sound:
            log.warning("%s is damaged or gone; tokenizing it again.", path)
        return sound

    def _deal(self, texts: Texts, shards: int, wanted: list[str]) -> Iterator[tuple[str, TextChunk]]:
        names = set(wanted)
        dealt = 0
        read = 0
        total = texts.train.size(self.part)
        for piece in texts.train.pieces(self.part):
            read += len(piece.text)
            self._progress("Tokenizing", read, total)
            name = _VALIDATION
            if not piece.held_out:
                block = dealt // BLOCK
                dealt = dealt + len(piece.text)
                name = self._name(block % shards)
                if shards > 1 and dealt // BLOCK > block:  # what follows in this shard is another text
                    piece = piece._replace(ends=True)
            if name in names:
                yield name, piece
        if texts.val and _VALIDATION in names and not self.part.source:  # once, with the first source
            yield from ((_VALIDATION, piece) for piece in texts.val.pieces(Part(self.part.is_chat)))
