"""A device for machines without a GPU. Its tensors claim to be on "meta" and hide their values on the CPU.

Like a real GPU's, they cannot be mixed with the CPU's or shown to numpy, and they run out of memory.
"""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from shoestring.planning import devices

DEVICE, aten = torch.device("meta"), torch.ops.aten
_MAY_MIX = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)  # whose indices may be the CPU's


class OnCard(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        self.values = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("the pretended GPU is gone")


class Card(TorchDispatchMode):
    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.most, self.used, self._known = capacity, 0, 0, set()

    def _free(self, key, size):
        self._known.discard(key)
        self.used -= size

    def _wrap(self, values):
        storage = values.untyped_storage()
        if (key := storage._cdata) not in self._known:
            if self.used + storage.nbytes() > self.capacity:
                raise torch.OutOfMemoryError("the pretended GPU is full")
            self._known.add(key)
            self.used += storage.nbytes()
            self.most = max(self.most, self.used)
            weakref.finalize(storage, self._free, key, storage.nbytes())
        return OnCard(values)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        ours, target = [x for x in tensors if isinstance(x, OnCard)], kwargs.get("device")
        if not ours and target != DEVICE:
            return function(*args, **kwargs)
        operands = [args[0], *args[2:3]] if function in _INDEXING else tensors
        if function not in _MAY_MIX and any(x.ndim and not isinstance(x, OnCard) for x in operands):
            raise RuntimeError(f"{function} was given tensors on two devices")
        plain = tree_map(lambda x: x.values if isinstance(x, OnCard) else x, (args, kwargs))
        result = function(*plain[0], **plain[1] | ({"device": "cpu"} if target else {}))
        if target and target != DEVICE:
            return result
        given = {id(getattr(x, "values", x) if isinstance(x, OnCard) else x): x for x in tensors}
        return tree_map(
            lambda x: x if not isinstance(x, torch.Tensor) else given[id(x)] if id(x) in given else self._wrap(x),
            result,
        )


@contextlib.contextmanager
def pretended(free=10**9, capacity=None):
    """`free` is what the planner is told, and `capacity` the truth."""
    with (
        mock.patch.object(devices, "choose", return_value=DEVICE),
        mock.patch.object(devices, "free_bytes", return_value=free),
        mock.patch.object(devices, "RUNTIME_BYTES", 0),
        Card(capacity or 10**12) as card,
    ):
        yield card
