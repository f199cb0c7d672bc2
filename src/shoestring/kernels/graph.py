"""Running a function's kernels again without its Python, as a CUDA graph does.

For one token, the Python between the kernels of a small model takes longer than they do.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shoestring.kernels.buffers import Pool, allocating_from
from shoestring.kernels.library import LISTENERS

_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.lift_fresh.default)


class _OwnPool(Pool):
    """Its blocks stay where they are for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.limit = sys.maxsize
        self._starts: set[int] = set()

    def take(self, *shape: int, **options: Any) -> np.ndarray:
        array = super().take(*shape, **options)
        self._starts.add(array.ctypes.data)
        return array

    def holds(self, x: Tensor) -> bool:
        return x.untyped_storage().data_ptr() in self._starts

    def unowned(self, x: Tensor) -> Tensor:
        """The same memory, without keeping its block from later use."""
        if not self.holds(x):
            return x
        storage = x.untyped_storage()
        memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
        return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class _TorchOperations(TorchDispatchMode):
    def __init__(self, operations: list[Callable[[], object]], pool: _OwnPool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operations = operations
        self._pool = pool

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported, which takes seconds and 100 MB

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.is_view or func in _ALLOCATIONS:
            return result
        args, kwargs = tree_map_only(Tensor, self._pool.unowned, (args, kwargs or {}))
        operation = functools.partial(func, *args, **kwargs)
        if func._schema.is_mutable:
            self._operations.append(operation)
        elif isinstance(result, Tensor):
            self._operations.append(lambda: result.copy_(operation()))
        else:
            raise TypeError(f"{func} gives Python a value, which a graph would not compute again")
        return result


class Graph:
    """The native kernels and torch operations of one call. A replay uses the same memory, in the same order.

    So change the inputs in place before `replay`. The function's Python must not depend on their values.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._operations: list[Callable[[], object]] = []
        self._pool = _OwnPool()
        self._kept: list[Tensor] = []  # those from elsewhere
        LISTENERS.append(self._add)
        try:
            with allocating_from(self._pool), _TorchOperations(self._operations, self._pool):
                self.output = function()
        finally:
            LISTENERS.pop()

    def _add(self, operation: Callable[[], object], arguments: Sequence[object]) -> None:
        self._operations.append(operation)
        self._kept += (x for x in arguments if isinstance(x, Tensor) and not self._pool.holds(x))

    def replay(self) -> None:
        for operation in self._operations:
            operation()
