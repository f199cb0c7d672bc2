"""reference.bin: the log-probabilities that the model gave the run's sequences before it was trained."""

import shlex
from pathlib import Path

import numpy as np
import xxhash

from shoestring.data.sampling.batches import Batch
from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.system.files import sync

FILE = "reference.bin"
_ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f8")])
_FORMAT_KEY = 1  # of the first entry, whose value is the format


def _keys(batch: Batch) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(np.stack(each[:2]).astype("<i4").tobytes()) for each in batch], np.uint64)


class Reference:
    def __init__(self, run: Path) -> None:
        self._path = run / FILE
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

    def _find(self, batch: Batch) -> np.ndarray | None:
        keys = _keys(batch)
        places = np.searchsorted(self._keys, keys)
        return places if (places < len(self._keys)).all() and (self._keys[places] == keys).all() else None

    def has(self, batch: Batch) -> bool:
        return self._find(batch) is not None

    def of(self, batch: Batch) -> list[float]:
        if (places := self._find(batch)) is None:
            raise InputError(
                f"{self._path} lacks some of the data: it is damaged, or the run was extended past what it covers.\n"
                f"Put it back, or go on with the present model as the reference: "
                f"--from {shlex.quote(str(self._path.parent))} --out NEW"
            )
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
        self.load()
