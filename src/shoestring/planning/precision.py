"""Which arithmetic suits this hardware. It depends on features alone, so that a resumed run chooses alike."""

import logging

import torch

from shoestring.errors import InputError
from shoestring.extras import need
from shoestring.kernels.device import HERE
from shoestring.kernels.library import is_native, kernel
from shoestring.kernels.products.arithmetic import ARITHMETICS, FLOAT
from shoestring.planning import devices
from shoestring.planning.rates import product_rate

log = logging.getLogger(__name__)


def cpu_features() -> list[str]:
    return sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)


def has_bf16() -> bool:
    return bool({"amx_bf16", "avx512_bf16", "bf16"} & {*cpu_features()})


def fastest_precision(*, ternary: bool, tuning: bool = False, family: str | None = None) -> str:
    """Most trained models have outliers that 8-bit gradients serve badly. BERT has few (quality.gradient_error)."""
    integers = "int" if tuning and family != "bert" else "int8"
    if HERE.device.type == "cuda":
        return "bf16" if devices.has_bf16(HERE.device) else "fp16"
    if not HERE.is_cpu:  # Apple's GPU multiplies float32 nearly as fast as the narrower types
        return "fp32"
    if ternary and is_native():
        return integers
    if "amx_bf16" in cpu_features():  # AVX-512's own bf16 is no faster than VNNI, which is finer
        return "bf16"
    return (
        integers if is_native() and not kernel().startswith("neon") else "fp32"
    )  # NEON's floats are as fast as its shorts


def still_suits(precision: str, its_kernel: str, its_device: str) -> bool:
    """Whether what `auto` meant on other hardware is sound here too. Then a run that has moved keeps it."""
    if its_device != devices.name():
        return False
    if not HERE.is_cpu:
        return True
    if precision == "bf16":
        return "amx_bf16" in cpu_features()
    return its_kernel == kernel() or all(name.startswith("avx") for name in (its_kernel, kernel()))


def check_precision(precision: str) -> None:
    """Refuse one that this device cannot do, and give the cost of one that it only emulates."""
    if precision in ("int", "int8") and not HERE.is_cpu:
        raise InputError(f"--precision {precision} is for CPUs.\nGive --precision auto, or --device cpu.")
    if precision == "fp8":
        if not devices.has_fp8(HERE.device):
            raise InputError(
                f"--precision fp8 needs an NVIDIA GPU from the RTX 40, L4 or H100 on, and this is {devices.name()}.\n"
                "Give --precision auto."
            )
        need("torchao.float8", "--precision fp8")
    on_cpu = has_bf16() if precision == "bf16" else bool({"amx_fp16", "avx512_fp16", "fp16_arith"} & {*cpu_features()})
    is_real = on_cpu if HERE.is_cpu else precision == "fp16" or devices.has_bf16(HERE.device)
    if precision in ("bf16", "fp16") and not is_real:
        cost = product_rate(FLOAT, 0.05, side=384) / product_rate(ARITHMETICS[precision], 0.05, side=384)
        message = "This hardware has no %s: its products take %.1f times as long as fp32's. Use --precision auto."
        log.warning(message, precision, cost)
