"""Tensors in page-aligned memory that is reused while wanted and really returned when not.

The C allocator does one or the other: it keeps freed memory in fragments that creep past a budget, or
maps every tensor anew and pays a page fault for each 4 kB.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from shoestring.kernels.device import HERE

SMALL = 32 * 1024  # bytes; smaller tensors are left to torch
_M_MMAP_THRESHOLD = -3
_MOST_SHRINKING = 8  # a stale block so many times too large is left for a larger tensor
_BYTE = np.dtype(np.uint8)
_NUMPY_TYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.int32: np.dtype(np.int32),
    torch.int8: np.dtype(np.int8),
    torch.uint8: _BYTE,
    torch.bfloat16: np.dtype(np.int16),
    torch.float16: np.dtype(np.float16),
}


class _Loan(weakref.ref[np.ndarray]):
    """Of a block to an array. It costs a fraction of `weakref.finalize`, and a step makes thousands."""

    __slots__ = ("block",)
    block: mmap.mmap


class Pool:
    """Blocks of memory, kept for the next tensor of the same size while `mapped` is within `limit`.

    Micro-batches of examples differ in length, so most sizes never come again. A block that no tensor has wanted
    since `next_batch` is stale, and gives its memory to a new size before any more is mapped.
    """

    def __init__(self) -> None:
        self.limit = 0
        self.mapped = 0
        self._idle: dict[int, list[mmap.mmap]] = {}  # by size, the size longest unused first
        self._idle_bytes = 0
        self._wanted: set[int] = set()  # the sizes taken since `next_batch`
        self._loans: dict[int, _Loan] = {}  # a weak reference that is itself gone tells nobody
        self._returned: deque[_Loan] = deque()  # a tensor may die on any thread, at any time
        self._lock = threading.Lock()
        self.most_in_use = 0
        self._overrun = 0

    def take(self, *shape: int, dtype: np.dtype = _BYTE) -> np.ndarray:
        """An array whose memory comes back when it and all its views are gone."""
        size = math.prod(shape) * dtype.itemsize
        rounded = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            self._collect()
            self._wanted.add(rounded)
            block = self._pop_idle(rounded) if rounded in self._idle else self._new_block(rounded)
            self.most_in_use = max(self.most_in_use, self.mapped - self._idle_bytes)
            self._overrun = max(self._overrun, self.mapped - self.limit)
        array = np.ndarray(shape, dtype, block)
        loan = _Loan(array, self._returned.append)
        loan.block = block
        self._loans[id(loan)] = loan
        return array

    def _pop_idle(self, size: int) -> mmap.mmap:
        block = self._idle[size].pop()
        if not self._idle[size]:
            del self._idle[size]
        self._idle_bytes -= size
        return block

    def _new_block(self, size: int) -> mmap.mmap:
        stale = [other for other in self._idle if other not in self._wanted]
        nearest = min(stale, key=lambda other: max(other / size, size / other), default=0)
        old = self._pop_idle(nearest) if stale and nearest <= _MOST_SHRINKING * size else None
        self.mapped += size - (len(old) if old else 0)
        self._shrink(self.limit)
        if old and sys.platform == "linux":  # it keeps its pages, and so spares their faults
            old.resize(size)
            return old
        return _map(size)

    @property
    def in_use(self) -> int:
        with self._lock:
            self._collect()
            return self.mapped - self._idle_bytes

    def take_overrun(self) -> int:
        """The most bytes by which the limit has been passed since the last call."""
        overrun = self._overrun
        self._overrun = 0
        return overrun

    def next_batch(self) -> None:
        with self._lock:
            self._wanted.clear()

    def set_limit(self, limit: int) -> None:
        with self._lock:
            self.limit = limit
            self._collect()
            self._shrink(limit)

    def _collect(self) -> None:
        while self._returned:
            block = self._loans.pop(id(self._returned.popleft())).block
            self._idle[len(block)] = blocks = self._idle.pop(len(block), [])
            blocks.append(block)
            self._idle_bytes += len(block)

    def _shrink(self, target: int) -> None:
        while self.mapped > target and self._idle:
            self.mapped -= len(self._pop_idle(next(iter(self._idle))))  # the last reference, so this unmaps it


def _map(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


POOL = Pool()
_POOLS = [POOL]  # the last one is in use


@contextlib.contextmanager
def allocating_from(pool: Pool) -> Iterator[None]:
    _POOLS.append(pool)
    try:
        yield
    finally:
        _POOLS.pop()


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Like `torch.empty`, on the device in use. A GPU has torch's own pool, and compiled code plans its buffers."""
    if HERE.is_cpu and not torch.compiler.is_compiling():
        return host_empty(*shape, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=HERE.device)


def host_empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """In RAM, from the pool."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALL:
        return torch.empty(shape, dtype=dtype)
    tensor = torch.from_numpy(_POOLS[-1].take(*shape, dtype=_NUMPY_TYPES[dtype]))
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def tighten_allocator() -> None:
    """Have glibc return what it holds, and map large blocks apart so that freeing them returns them too."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # another C library
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 256 * 1024)
            libc.malloc_trim(0)
