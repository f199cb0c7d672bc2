"""Any nest of state dicts as safetensors and JSON, without pickle."""

import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from shoestring.system.files import sync

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def _flatten(value: Any, name: str, tensors: dict[str, Tensor], storages: set[int]) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value).detach().cpu().contiguous()
        is_shared = (
            storage := tensor.untyped_storage().data_ptr()
        ) in storages or tensor.nbytes != tensor.untyped_storage().nbytes()
        name += ("+" if name in tensors else "") + str(len(tensors)) * (name in tensors)
        tensors[name] = tensor.clone() if is_shared else tensor
        storages.add(storage)
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, Mapping):
        items = [
            [_flatten(key, name, tensors, storages), _flatten(item, f"{name}.{key}".lstrip("."), tensors, storages)]
            for key, item in value.items()
        ]
        versions = getattr(value, "_metadata", None)  # of a module's parts, which decide how they load
        return {"counter" if isinstance(value, Counter) else "dict": items} | (
            {"versions": versions} if versions else {}
        )
    for kind, container in _CONTAINERS.items():
        if isinstance(value, container):
            return {kind: [_flatten(item, f"{name}.{index}", tensors, storages) for index, item in enumerate(value)]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"{name} is a {type(value).__name__}; a checkpoint holds tensors, numbers, strings and containers of them"
    )


def _rebuild(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    kind, content = next(iter(value.items()))
    if kind in ("tensor", "array"):
        return tensors[content].clone() if kind == "tensor" else tensors[content].numpy().copy()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](_rebuild(item, tensors) for item in content)
    items = {_rebuild(key, tensors): _rebuild(item, tensors) for key, item in content}
    if "versions" in value:
        (ordered := OrderedDict(items))._metadata = value["versions"]  # type: ignore[attr-defined]
        return ordered
    return Counter(items) if kind == "counter" else items


def write_state(state: Any, path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_flatten(state, "", tensors, set()))
    save_file(tensors, path, metadata={"format": "pt", "layout": layout})
    sync(path)


def read_state(path: Path) -> Any:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return _rebuild(json.loads(header["__metadata__"]["layout"]), load_file(path))
