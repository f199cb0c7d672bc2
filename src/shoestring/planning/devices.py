"""Finding a GPU, and what it has room for."""

import contextlib
import importlib
import logging
import os
from collections.abc import Iterator

import torch

from shoestring.errors import InputError
from shoestring.kernels.device import CPU, HERE, using
from shoestring.planning.cost_model import STAGING_BYTES
from shoestring.settings.units import format_size
from shoestring.system import machine

VARIABLE = "SHOESTRING_DEVICE"
RUNTIME_BYTES = 1_000_000_000  # of RAM, for the libraries that a GPU loads as it starts computing; a guess
AMPERE = 8  # the first generation of cards with bf16
_FP8_CAPABILITY = (8, 9)  # Ada
_COMPILED_FORMS = 64  # of one function, for its types and layouts; torch stops at 8
_RESERVE = 0.1  # of a card's memory, for its context and for gaps between tensors
_PREPARING_BYTES = 200_000_000  # by which the process grows before its first step, at most
log = logging.getLogger(__name__)


def found() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _least_memory() -> int:
    return machine.resident_bytes() + RUNTIME_BYTES + STAGING_BYTES + _PREPARING_BYTES


def choose(asked: str | None, before: str | None, index: int = 0, memory: int | None = None) -> torch.device:
    """`before` is the kind that the run last used, and `index` numbers this process among those of its machine."""
    kind = asked or before or os.environ.get(VARIABLE) or "auto"
    if kind == "auto":
        # MPS has neither the native kernels nor the packed base, so it is only for those who ask for it.
        kind = "cuda" if found() == "cuda" else before or "cpu"
        if kind != "cpu" and not before and memory and memory < _least_memory():
            log.info("Using the CPU, as the GPU needs --memory %s or more.", format_size(_least_memory()))
            kind = "cpu"
    if kind not in ("cpu", found()):
        cause = f"this run was on {kind}" if kind == before else f"{kind} was asked for"
        raise InputError(f"{cause}, and torch finds no such GPU here.\nTo go on far more slowly, add --device cpu.")
    if kind == "cuda" and index >= torch.cuda.device_count():
        raise InputError("this machine has more processes than GPUs.\nStart one for each GPU, or add --device cpu.")
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def has_bf16(device: torch.device) -> bool:
    """In its hardware. torch reports it on older cards too, where it is emulated."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= AMPERE


def has_fp8(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= _FP8_CAPABILITY
    )


def name() -> str:
    return torch.cuda.get_device_name(HERE.device) if HERE.device.type == "cuda" else HERE.device.type


def free_bytes() -> int:
    if HERE.device.type == "cuda":
        return torch.cuda.mem_get_info(HERE.device)[0] + torch.cuda.memory_reserved(HERE.device)
    # Apple's GPU uses the machine's own RAM, and the process needs a part of what is free.
    unified = machine.free_bytes() + torch.mps.current_allocated_memory() - RUNTIME_BYTES - STAGING_BYTES
    return max(0, min(torch.mps.recommended_max_memory(), unified))


def is_out_of_memory(error: RuntimeError) -> bool:
    """Apple's backend has no error of its own for it."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def free_device_bytes(device_memory: int | None) -> int:
    """For tensors."""
    return int((1 - _RESERVE) * min(free_bytes(), device_memory or free_bytes()))


def synchronize() -> None:
    if HERE.device.type in ("cuda", "mps"):
        torch.accelerator.synchronize()


@contextlib.contextmanager
def computing_on(device: torch.device, device_memory: int | None, *, compiles: bool) -> Iterator[None]:
    """On CUDA, a tensor that would pass `device_memory` is an out-of-memory error."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(using(device, compiles=compiles))
        if device != CPU:  # layers use the store in their backward passes
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if compiles:
            stack.enter_context(importlib.import_module("torch._dynamo.config").patch(recompile_limit=_COMPILED_FORMS))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            whole = torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, (device_memory or whole) / whole), device)
            stack.callback(torch.cuda.empty_cache)
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        yield
