"""reference.bin: the log-probabilities that the model gave the run's sequences before it was trained."""

import shlex

import numpy as np
import xxhash

from shoestring.data.sampling.batches import Batch
from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.runs.folder import RunFolder
from shoestring.system.files import sync
from shoestring.system.uncached import checksum

FILE = "reference.bin"
_ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f8")])
_FORMAT_KEY = 1  # of the first entry, whose value is the format


def _keys(batch: Batch) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(np.stack(each[:2]).astype("<i4").tobytes()) for each in batch], np.uint64)


class Reference:
    def __init__(self, folder: RunFolder, *, can_be_made_again: bool) -> None:
        self._folder = folder
        self._path = folder.path / FILE
        expected = folder.record().reference_checksum
        if expected and not (self._path.exists() and checksum(self._path) == expected):
            if not can_be_made_again:
                raise self._error("is missing or damaged")
            self._path.unlink(missing_ok=True)
        self.load()

    def load(self) -> None:
        size = self._path.stat().st_size if self._path.exists() else 0
        entries = np.fromfile(self._path, _ENTRY, size // _ENTRY.itemsize) if size else np.empty(0, _ENTRY)
        if len(entries) and entries[0]["key"] == _FORMAT_KEY:
            formats.require_known(int(entries[0]["log_prob"]), formats.REFERENCE, self._path)
        else:
            entries = entries[:0]
        self._count = len(entries)  # a kill may have left part of one more
        self._keys, firsts = np.unique(entries["key"], return_index=True)
        self._log_probs = entries["log_prob"][firsts]

    def _error(self, cause: str) -> InputError:
        run = shlex.quote(str(self._folder.path))
        return InputError(
            f"{self._path} {cause}.\nPut it back, or go on with the present model as the reference: "
            f"shoestring train DATA --model {run} --objective {self._folder.config().objective} --out NEW"
        )

    def _find(self, batch: Batch) -> np.ndarray | None:
        keys = _keys(batch)
        places = np.searchsorted(self._keys, keys)
        return places if (places < len(self._keys)).all() and (self._keys[places] == keys).all() else None

    def has(self, batch: Batch) -> bool:
        return self._find(batch) is not None

    def of(self, batch: Batch) -> list[float]:
        if (places := self._find(batch)) is None:
            raise self._error("lacks some of the data, as the run was extended past what it covers")
        return [float(value) for value in self._log_probs[places]]

    def add(self, batch: Batch, log_probs: list[float]) -> None:
        """They are found after the next `load`."""
        header = [] if self._count else [(_FORMAT_KEY, formats.REFERENCE)]
        entries = np.array([*header, *zip(_keys(batch), log_probs, strict=True)], _ENTRY)
        with self._path.open("ab") as file:
            file.truncate(self._count * _ENTRY.itemsize)
            file.write(entries.tobytes())
        self._count += len(entries)

    def finish(self) -> None:
        sync(self._path)
        self._folder.note(reference_checksum=checksum(self._path))
        self.load()
