"""Loads the native library and picks the instruction set."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import shoestring.kernels
from shoestring.errors import InputError
from shoestring.kernels.device import HERE
from shoestring.system import openmp

VARIABLE = "SHOESTRING_KERNEL"
REFERENCE = "torch"
# The first that runs is the default. The last two have only been emulated, so they must be asked for.
_INSTRUCTION_SETS = ("avx512vnni", "avxvnni", "avx512", "avx2", "neon", "avx512amx", "neoni8mm")
_CHECKOUT = Path(__file__).parents[3]
_REINSTALL = "Install Shoestring again from a wheel, or with a C++ compiler; `pip install -v` shows why a build fails"

# The letters of a `Kernel`'s signature. Capitals are tensors.
_TYPES = {
    "v": None,
    "n": ctypes.c_int64,
    "x": ctypes.c_double,
    "F": torch.float32,
    "B": torch.int8,
    "I": torch.int32,
    "L": torch.int64,
}

LISTENERS: list[Callable[[Callable[[], object], Sequence[object]], None]] = []  # of each call, and its arguments


@functools.cache
def _openmp() -> list[int | None]:
    return openmp.entry_points(Path(torch.__file__).parent)


def has_threads() -> bool:
    """Whether the native kernels can use more than one core."""
    return any(_openmp())


def _require_fresh(library: ctypes.CDLL, path: Path) -> None:
    """In a checkout, the library must have been built from today's csrc/. CMakeLists.txt computes the same hash."""
    sources = sorted([*_CHECKOUT.glob("csrc/*.cpp"), *_CHECKOUT.glob("csrc/*.h")], key=str)
    if _CHECKOUT / "csrc/ggml_blocks.h" not in sources:  # installed from a wheel
        return
    expected = hashlib.sha256(b"".join(map(Path.read_bytes, sources)).replace(b"\r", b"")).hexdigest()
    built_from = getattr(library, "shoestring_source_hash", lambda: b"")
    built_from.restype = ctypes.c_char_p  # type: ignore[union-attr]
    if built_from().decode() != expected:
        command = shlex.join([sys.executable, "-m", "pip", "install", "--editable", str(_CHECKOUT)])
        raise InputError(f"{path} was built from other sources than {_CHECKOUT / 'csrc'}.\nBuild it again: {command}")


@functools.cache
def _library() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    for folder in shoestring.kernels.__path__:
        for path in Path(folder).glob("libshoestring_kernels.*"):
            try:
                library = ctypes.CDLL(str(path))
            except OSError as error:
                return f"the native kernels did not load ({error}). {_REINSTALL}"
            _require_fresh(library, path)
            library.shoestring_use_openmp(*map(ctypes.c_void_p, _openmp()))
            return library
    return f"no native kernels were built at install time. {_REINSTALL}"


def _has(instruction_set: str) -> bool:
    return bool(getattr(_library(), f"shoestring_has_{instruction_set}")())


@functools.cache
def available() -> tuple[str, ...]:
    """The kernels that run here, the default first."""
    library = _library()
    if isinstance(library, str):
        return (REFERENCE,)
    built = (name for name in _INSTRUCTION_SETS if hasattr(library, f"shoestring_{name}_pack_ternary"))
    return (*(name for name in built if _has(name)), REFERENCE)


@functools.cache
def kernel() -> str:
    """The kernels in use: an instruction set, or "torch" for the references."""
    forced = os.environ.get(VARIABLE)
    if forced and forced not in available():
        raise InputError(f"{VARIABLE}={forced} cannot run here.\nUnset it, or choose from: {', '.join(available())}.")
    enable = getattr(_library(), f"shoestring_enable_{forced}", None)
    if enable and _has(str(forced)) and not enable():
        raise InputError(f"the system does not let this process use {VARIABLE}={forced}.\nUnset it.")
    return forced or available()[0]


def is_native() -> bool:
    return HERE.is_cpu and kernel() != REFERENCE


def shortcoming() -> str | None:
    """Why the CPU's kernels are slower than they could be, and the fix."""
    if kernel() != REFERENCE:
        if has_threads() or torch.get_num_threads() == 1:
            return None
        return "The kernels use one core, as this torch has no OpenMP. Install torch from PyPI or pytorch.org."
    library = _library()
    reason = library if isinstance(library, str) else "this CPU has neither AVX2 nor ARM's dot product"
    return f"Using the slower PyTorch kernels: {f'{VARIABLE} asks for them' if len(available()) > 1 else reason}."


def announce_reference() -> None:
    """Each command begins with this, so the variable is read anew."""
    kernel.cache_clear()
    if HERE.is_cpu and (message := shortcoming()):
        _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


@functools.cache
def _function(instruction_set: str, name: str, signature: str) -> Callable[..., Any]:
    library = _library()
    assert not isinstance(library, str)
    function = library[f"shoestring_{instruction_set}_{name}"]
    types: list[Any] = [ctypes.c_void_p if c.isupper() else _TYPES[c] for c in signature.replace(" ", "")]
    function.restype = types[0]
    function.argtypes = types[1:]
    return function


def _invoke(name: str, signature: str, arguments: Sequence[Any]) -> Any:
    values = [argument.data_ptr() if hasattr(argument, "data_ptr") else argument for argument in arguments]
    function = _function(kernel(), name, signature)
    for listener in LISTENERS:
        listener(functools.partial(function, *values), arguments)
    return function(*values)


@functools.lru_cache(1024)
def _size(_kernel: str, name: str, arguments: tuple[int, ...]) -> int:
    return int(_invoke(name, "n " + "n" * len(arguments), arguments))


def size(name: str, *arguments: int) -> int:
    """Ask the library how large a packed copy or a scratch buffer must be."""
    return _size(kernel(), name, arguments)


@dataclass(frozen=True)
class Kernel:
    """A native kernel, declared beside the function that calls it.

    `signature` has a letter for the result and one for each argument, as in "v FFnn". `_TYPES` gives their meaning.
    The C function takes the number of threads first, which the signature leaves out.
    """

    name: str
    signature: str

    @functools.cached_property
    def _with_threads(self) -> str:
        result, letters = self.signature.split()
        return f"{result} n{letters}"

    @functools.cached_property
    def _tensors(self) -> list[tuple[int, object]]:
        _, letters = self.signature.split()
        return [(index, _TYPES[letter]) for index, letter in enumerate(letters) if letter.isupper()]

    def __call__(self, *arguments: Any) -> Any:
        """The caller checks shapes. This checks each tensor's type, device and layout."""
        for index, dtype in self._tensors:
            x = arguments[index]
            if x is not None and (x.dtype is not dtype or not x.is_cpu or not x.is_contiguous()):
                raise TypeError(f"{self.name} needs a contiguous {dtype} tensor on the CPU")
        return _invoke(self.name, self._with_threads, (torch.get_num_threads(), *arguments))


def require_shape(shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"expected shape {tuple(shape)}, got {tuple(tensor.shape)}")
