"""Which arithmetic suits this hardware. It depends on features alone, so that a resumed run chooses alike."""

import logging

import torch

from shoestring.engine.rates import product_rate
from shoestring.kernels.arithmetic import ARITHMETICS, FLOAT
from shoestring.kernels.library import is_native, kernel

log = logging.getLogger(__name__)


def cpu_features() -> list[str]:
    return sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)


def has_bf16() -> bool:
    return bool({"amx_bf16", "avx512_bf16", "bf16"} & {*cpu_features()})


def fastest_precision(*, ternary: bool) -> str:
    if ternary and is_native():
        return "int"
    if "amx_bf16" in cpu_features():  # AVX-512's own bf16 is no faster than VNNI, which is finer
        return "bf16"
    return "int" if is_native() and kernel() != "neon" else "fp32"  # NEON multiplies floats as fast as shorts


def warn_if_emulated(precision: str) -> None:
    if precision == "bf16" and not has_bf16():
        cost = product_rate(FLOAT, 0.05, side=384) / product_rate(ARITHMETICS[precision], 0.05, side=384)
        log.warning("This CPU has no bf16: its products take %.1f times as long as fp32's. Use --precision auto.", cost)
