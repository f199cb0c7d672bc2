"""ctypes trusts a signature, so a wrong one corrupts memory in silence. Each is checked against the C++ source."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LETTERS = {
    "void": "v",
    "Size": "n",
    "double": "x",
    "float*": "F",
    "int8_t*": "B",
    "uint8_t*": "B",
    "TokenRun*": "B",
    "int32_t*": "I",
    "uint32_t*": "I",
    "int64_t*": "L",
}


def found_in(files, pattern):
    return [match for path in ROOT.glob(files) for match in re.findall(pattern, path.read_text(encoding="utf-8"))]


def letters_of(parameters):
    return "".join(LETTERS[parameter.replace("const ", "").split()[0]] for parameter in parameters.split(","))


def test_every_kernel_is_declared_as_it_is_defined():
    defined = {
        name: f"{LETTERS[result]} {letters_of(parameters)}"
        for result, name, parameters in found_in(
            "csrc/*.h", r"EXPORT (void|double) KERNEL\((\w+)\)\(Size[^,]*,([^)]*)\)"
        )
    }
    declared = dict(found_in("src/**/*.py", r'\bKernel\("(\w+)", "([^"]*)"\)'))
    assert "gemm_i8" in declared
    assert declared == defined
