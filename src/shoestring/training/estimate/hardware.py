"""What this machine has, and how fast it is."""

import os
from pathlib import Path
from typing import Any

import psutil
import torch

from shoestring.kernels import library
from shoestring.kernels.buffers import POOL
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.planning import devices, rates
from shoestring.planning.precision import cpu_features, fastest_precision, has_bf16
from shoestring.settings.presets import PRESETS
from shoestring.system import machine
from shoestring.system.temporary import temporary_folder

_NOTABLE = (
    "avx2",
    "fma3",
    "avx_vnni",
    "avx512_f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_bf16",
    "neon",
    "dot",
    "i8mm",
    "bf16",
)


def _accelerator(kind: str, name: str, memory: int, *, bf16: bool) -> dict[str, Any]:
    return {"kind": kind, "name": name, "memory_bytes": memory, "bf16": bf16}


def accelerators() -> list[dict[str, Any]]:
    """`bf16` says that it is in the hardware: torch reports it on older cards too, where it is emulated."""
    found = []
    for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        found.append(_accelerator("cuda", card.name, card.total_memory, bf16=card.major >= devices.AMPERE))
    if torch.backends.mps.is_available():
        found.append(_accelerator("mps", "Apple GPU", torch.mps.recommended_max_memory(), bf16=has_bf16()))
    return found


def _disk_rate(folder: Path) -> float:
    with temporary_folder(folder) as temporary:
        return rates.disk_rate(temporary / "probe", PRESETS["1b"].shape, 0.3)


def describe(folder: Path) -> dict[str, Any]:
    """The disk is that of `folder`, which must exist. It is left as it was."""
    POOL.set_limit(2**26)
    precisions = ["fp32", *(["int", "int8"] if library.is_native() else []), *(["bf16"] if has_bf16() else [])]
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name", "unknown"),
        "features": [name for name in _NOTABLE if name in cpu_features()],
        "cores": psutil.cpu_count(logical=False),
        "logical_cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "free_memory_bytes": machine.free_bytes(),
        "container_limit_bytes": machine.container_limit(),
        "kernel": library.kernel(),
        "kernels": list(library.available()),
        "shortcoming": library.shortcoming(),
        "precision": {
            "dense": fastest_precision(ternary=False),
            "ternary": fastest_precision(ternary=True),
            "tuning": fastest_precision(ternary=False, tuning=True),
        },
        "peak_flops": rates.float_peak(1.0),
        "ceilings": rates.ceilings(0.3),
        "product_flops": {name: rates.product_rate(ARITHMETICS[name].backward, 0.3, side=1536) for name in precisions},
        "disk_bytes_per_s": _disk_rate(folder) if os.access(folder, os.W_OK) else None,
        "disk_free_bytes": psutil.disk_usage(str(folder)).free,
        "disk_is_ram": machine.is_in_ram(folder),
        "accelerators": accelerators(),
    }
