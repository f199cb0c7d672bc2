"""Tensors in files, read ahead and written behind by two threads while the cores compute.

A tensor is always rewritten whole, in row order, to another file. A file that has been shared never changes
again, so a checkpoint can be a hard link to it. The others are reused: on a drive that trims, deleting a file
takes as long as writing it.
"""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from shoestring.kernels.buffers import host_empty
from shoestring.store.tensor_files import Reader, Spec, Stored, TensorWriter

Part = tuple[Spec, range]


@dataclass
class _File:
    read: Reader
    rows: int  # handed to the writer so far
    writer: TensorWriter | None = None  # None for a file that is not ours
    kind: int | str = 0  # which tensors may reuse the file
    written: Future[None] | None = None  # the latest write
    shared: bool = False
    reads: list[Future[None]] = field(default_factory=list)


def family(name: str) -> str:
    """Tensors whose names differ only after a "#" are placed together."""
    return name.partition("#")[0]


def _size(part: Part) -> int:
    return part[0].row_bytes * len(part[1])


class Disk:
    def __init__(self, folder: Path | None) -> None:
        """Without a folder, it only reads."""
        self.window = 0  # bytes that may be read ahead, and as many again written behind
        self.bytes_read = self.bytes_written = 0
        self.wait_s = 0.0
        self._folder = folder
        self._numbers = itertools.count()
        self._files: dict[str, _File] = {}
        self._rewrites: dict[str, _File] = {}  # begun, and not yet handed their last row
        self._spare: defaultdict[int | str, list[Path]] = defaultdict(list)
        self._expected: dict[Part, None] = {}
        self._ahead: dict[Part, tuple[Future[None], Tensor]] = {}
        self._behind: deque[tuple[Future[None], list[Tensor]]] = deque()
        self._reader = ThreadPoolExecutor(1, "read-ahead")
        self._writer = ThreadPoolExecutor(1, "write-behind")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def adopt(self, spec: Spec, read: Reader) -> None:
        self._files[spec.name] = _File(read, spec.shape[0])

    def is_adopted(self, name: str) -> bool:
        return name in self._files and self._files[name].writer is None

    def share(self, name: str) -> tuple[Path, str] | None:
        """The finished file that holds just this tensor, and its checksum. It will never be written again."""
        self.drain()
        file = self._files.get(name)
        if file is None or file.writer is None:
            return None
        file.shared = True
        return file.writer.path, file.writer.checksum

    def expect(self, parts: Iterable[Part]) -> None:
        """Say what will be read next, in order. This replaces what was said before."""
        wanted = dict.fromkeys(parts)
        self._forget([part for part in self._ahead if part not in wanted])
        self._expected = {part: None for part in wanted if part not in self._ahead}
        self.advance()

    def advance(self) -> None:
        """Let go of what has been written, and start the reads that there is room for."""
        while self._behind and self._behind[0][0].done():
            self._behind.popleft()[0].result()
        room = self.window - sum(map(_size, self._ahead))
        while self._expected:
            part = next(iter(self._expected))
            if part[0].name in self._files:
                if _size(part) > room:
                    return
                room -= _size(part)
                self._ahead[part] = self._start_read(part)
            del self._expected[part]

    def read(self, spec: Spec, rows: range) -> Tensor:
        part = (spec, rows)
        self._expected.pop(part, None)
        future, tensor = self._ahead.pop(part) if part in self._ahead else self._start_read(part)
        self.advance()
        self._wait(future)
        return tensor

    def _start_read(self, part: Part) -> tuple[Future[None], Tensor]:
        spec, rows = part
        rewrite = self._rewrites.get(spec.name)
        file = rewrite if rewrite and rows.stop <= rewrite.rows else self._files[spec.name]
        tensor = host_empty(len(rows), *spec.shape[1:], dtype=spec.dtype)
        written = file.written
        box = [tensor]  # emptied by the job, so that the thread keeps no buffer alive

        def job() -> None:
            if written:
                written.result()
            file.read(rows, box.pop())

        self.bytes_read += _size(part)
        file.reads = [*(read for read in file.reads if not read.done()), self._reader.submit(job)]
        return file.reads[-1], tensor

    def write(self, spec: Spec, rows: range, tensor: Tensor) -> None:
        """The tensor may be read, but not changed, after this."""
        if rows.start == 0:
            self._remove(self._rewrites.pop(spec.name, None))
            # A checkpoint's file must have its exact size. Activations vary in size, and are never in one.
            varies = family(spec.name) if "#" in spec.name else None
            writer = TensorWriter([spec], lambda size: self._path_for(varies or size))
            stored = Stored(spec, writer.path, writer.data_offset)
            self._rewrites[spec.name] = _File(stored.read, 0, writer, varies or writer.size)
        file = self._rewrites[spec.name]
        if rows.start != file.rows or (appender := file.writer) is None:
            raise RuntimeError(f"the rows of {spec.name} must be written in order")
        self._forget([p for p in self._ahead if p[0].name == spec.name and p[1].start < rows.stop])
        box = [tensor]

        def job() -> None:
            appender.append(box[0])
            box.clear()  # before anyone hears that the write is done

        file.written = self._writer.submit(job)
        file.rows = rows.stop
        self._behind.append((file.written, box))
        self.bytes_written += tensor.nbytes
        if rows.stop == spec.shape[0]:
            self._remove(self._files.get(spec.name))
            self._files[spec.name] = self._rewrites.pop(spec.name)
        while sum(held.nbytes for _, waiting in self._behind for held in waiting[:]) > self.window:
            self._wait(self._behind.popleft()[0])
        self.advance()

    def _path_for(self, kind: int | str) -> Path:
        if self._folder is None:
            raise RuntimeError("this store has no folder to write to")
        if self._spare[kind]:
            return self._spare[kind].pop()
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / f"{next(self._numbers)}.safetensors"

    def delete(self, name: str) -> None:
        self._forget([part for part in self._ahead if part[0].name == name])
        self._remove(self._files.pop(name, None))
        self._remove(self._rewrites.pop(name, None))

    def _forget(self, parts: list[Part]) -> None:
        for part in parts:
            self._wait(self._ahead.pop(part)[0])  # its buffer counts until the read is over

    def _remove(self, file: _File | None) -> None:
        if file and file.writer:
            for read in file.reads:
                self._wait(read)
            if file.shared:
                self._behind.append((self._writer.submit(file.writer.path.unlink), []))
            else:  # the writer works in order, so whatever it still owes this file comes before any reuse
                self._spare[file.kind].append(file.writer.path)

    def _wait(self, future: Future[Any]) -> None:
        start = time.perf_counter()
        future.result()
        self.wait_s += time.perf_counter() - start

    def drain(self) -> None:
        """Wait for every write, and raise the error of one that failed."""
        while self._behind:
            self._wait(self._behind.popleft()[0])

    def delete_spare_files(self) -> None:
        self.drain()
        for paths in self._spare.values():
            while paths:
                paths.pop().unlink(missing_ok=True)

    def close(self) -> None:
        self._writer.shutdown()
        self._reader.shutdown()
        self._ahead.clear()
