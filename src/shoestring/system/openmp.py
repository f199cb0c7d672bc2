"""The OpenMP runtime that torch has loaded. The native kernels run on its threads."""

import ctypes
import sys
from pathlib import Path

_LLVM_ENTRIES = ("__kmpc_fork_call", "__kmpc_global_thread_num", "__kmpc_push_num_threads")
_LIBRARIES = {"win32": "libiomp5md.dll", "darwin": "libtorch_cpu.dylib"}


def entry_points(torch_folder: Path) -> list[int | None]:
    """The arguments of `shoestring_use_openmp`: addresses, or None for what the runtime lacks.

    On Linux and macOS, a library also gives the symbols of those that it depends on.
    """
    name = _LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    path = torch_folder / "lib" / name
    try:
        library = ctypes.CDLL(str(path) if path.exists() else name)
    except OSError:
        return [None, None, None, None]
    functions = (getattr(library, entry, None) for entry in ("GOMP_parallel", *_LLVM_ENTRIES))
    return [ctypes.cast(function, ctypes.c_void_p).value if function else None for function in functions]
