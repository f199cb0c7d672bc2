"""Here `kernel` also covers, as slow tests, builds that run in another process. `.ci/run` installs what they need."""

import contextlib
import platform
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from support import use_kernel

from shoestring.kernels import library

ROOT, ELSEWHERE = Path(__file__).parents[2], Path(__file__).parent / "elsewhere"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
X86 = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma"]}
BUILDS = {  # the instruction set, and the one that must be in the hardware
    "avx2 sanitized": ("avx2", "avx2"),
    "avx512 sanitized": ("avx512", "avx512"),
    "avxvnni in SIMDe": ("avxvnni", "avx2"),
    "avx512vnni in SIMDe": ("avx512vnni", "avx512"),
    "neon in qemu": ("neon", "avx2"),
    "amx emulated": ("avx512amx", "avx2"),
    "i8mm in qemu": ("neoni8mm", "avx2"),
}
ONLY_FOR_PACKED = ("avx512amx", "neoni8mm")  # in all else they are the kernels that they build on


def build(name, needs, folder):
    """Return the command that serves the kernels."""
    server, shared = folder / "server", folder / "libshoestring_kernels.so"
    if name.startswith("neon"):
        compiler, flags, launcher = (
            "aarch64-linux-gnu-g++",
            [],
            ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"],
        )
        target = {
            "SYSTEM_NAME": "Linux",
            "SYSTEM_PROCESSOR": "aarch64",
            "CXX_COMPILER": compiler,
            "BUILD_TYPE": "Release",
        }
        subprocess.run(["cmake", ROOT, *(f"-DCMAKE_{k}={v}" for k, v in target.items())], cwd=folder, check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
    else:
        compiler, flags, launcher = "g++", SANITIZERS * (name == needs), []
        options = [*X86[needs], *flags, *["-include", ELSEWHERE / "vnni.h"] * (name != needs)]
        if name == "avx512amx":
            options = ["-Wno-psabi", "-include", ELSEWHERE / "avx512.h", *options, "-include", ELSEWHERE / "amx.h"]
        common = ["-std=c++17", "-O1", "-ffp-contract=off", "-fPIC", "-shared"]
        subprocess.run([compiler, *common, *options, ROOT / f"csrc/{name}.cpp", "-o", shared], check=True)
    subprocess.run([compiler, "-std=c++17", *flags, ELSEWHERE / "server.cpp", "-ldl", "-o", server], check=True)
    return [*launcher, server, shared]


def invoke(server, symbol, signature, arguments):
    storages, integers, doubles = {}, [], []
    for letter, value in zip(signature[2:], arguments, strict=True):
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            storages.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
            integers += [list(storages).index(storage.data_ptr()), value.data_ptr() - storage.data_ptr()]
        elif letter == "x":
            doubles.append(value)
        else:
            integers += [-1, int(value or 0)]
    server.stdin.write(struct.pack("q", len(symbol)) + symbol.encode() + struct.pack("q", len(storages)))
    for array in storages.values():
        server.stdin.write(struct.pack("q", array.size) + array.tobytes())
    words = (len(integers) // 2, *integers, *[*doubles, *8 * [0.0]][:8], signature[0] == "x")
    server.stdin.write(struct.pack(f"{1 + len(integers)}q8dq", *words))
    server.stdin.flush()
    result = server.stdout.read(8)
    assert result, f"the server died in {symbol}; its report is in the captured stderr"
    for array in storages.values():
        assert server.stdout.readinto(array) == array.size
    return struct.unpack("d", result)[0]


@pytest.fixture(scope="session")
def serving_commands():
    return {}


@pytest.fixture(params=[*library.available(), *(pytest.param(name, marks=pytest.mark.slow) for name in BUILDS)])
def kernel(request, monkeypatch, serving_commands, tmp_path_factory):
    name, needs = BUILDS.get(request.param, (request.param, None))
    if name in ONLY_FOR_PACKED and request.path.name != "test_packed.py":
        pytest.skip("it differs only in the packed product")
    with contextlib.ExitStack() as stack:
        if needs:
            if needs not in library.available() or platform.system() != "Linux":
                pytest.skip(f"needs Linux and {needs}")
            if name not in serving_commands:
                serving_commands[name] = build(name, needs, tmp_path_factory.mktemp(name))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            server = stack.enter_context(subprocess.Popen(serving_commands[name], **pipes))
            monkeypatch.setattr(library, "available", lambda: (name, library.REFERENCE))
            monkeypatch.setattr(library, "_invoke", lambda f, *rest: invoke(server, f"shoestring_{name}_{f}", *rest))
        use_kernel(monkeypatch, name)
        yield name
