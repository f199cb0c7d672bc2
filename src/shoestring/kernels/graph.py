"""Running a function's kernels again without its Python, as a CUDA graph does.

For one token, the Python between the kernels of a small model takes longer than they do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shoestring.kernels.library import LISTENERS

_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.lift_fresh.default)


class _TorchOperations(TorchDispatchMode):
    def __init__(self, add: Callable[[Callable[[], object], Sequence[object]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._add = add

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported, which takes seconds and 100 MB

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = functools.partial(func, *args, **kwargs or {})
        result = operation()
        if func._schema.is_mutable:
            self._add(operation, ())
        elif not (func.is_view or func in _ALLOCATIONS):
            if not isinstance(result, Tensor):
                raise TypeError(f"{func} gives Python a value, which a graph would not compute again")
            self._add(lambda: result.copy_(operation()), ())
        return result


class Graph:
    """The native kernels and torch operations of one call. All their tensors stay alive, and in their places.

    So change the inputs in place before `replay`. The function's Python must not depend on their values.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._operations: list[Callable[[], object]] = []
        self._arguments: list[Sequence[object]] = []
        LISTENERS.append(self._add)
        try:
            with _TorchOperations(self._add):
                self.output = function()
        finally:
            LISTENERS.pop()

    def _add(self, operation: Callable[[], object], arguments: Sequence[object]) -> None:
        self._operations.append(operation)
        self._arguments.append(arguments)

    def replay(self) -> None:
        for operation in self._operations:
            operation()
