"""The ways to multiply float matrices: what `--precision` chooses. Shapes: M = rows, K = depth, N = columns."""

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import is_native
from shoestring.kernels.products import blocked, float8


@dataclass(frozen=True)
class Arithmetic:
    """This one is float32. Matrices may be stored by rows or by columns; results are float32, by rows."""

    dtype: torch.dtype = torch.float32  # of PyTorch's attention
    packs: ClassVar[bool] = False  # whether `right` makes a copy

    @property
    def backward(self) -> "Arithmetic":
        """For a linear's two gradients."""
        return self

    @property
    def fine(self) -> "Arithmetic":
        """The same, for a linear whose gradients need as many bits as its forward product."""
        return self

    def right(self, b_KN: Tensor) -> Any:
        """The right-hand matrix in the form that `multiply` takes, any number of times."""
        return b_KN

    def multiply(self, a_MK: Tensor, b: Any, out_MN: Tensor, onto_MN: Tensor | None = None) -> None:
        """Set `out_MN` to a times b, plus `onto_MN`, which may be itself."""
        if onto_MN is None or onto_MN is out_MN:
            out_MN.addmm_(a_MK, b, beta=onto_MN is not None)
        else:
            out_MN.addmm_(a_MK, b, beta=0).add_(onto_MN)

    def right_bytes(self, depth: int, columns: int) -> int:
        return 0

    def work_bytes(self, rows: int, depth: int, columns: int) -> int:
        """During `multiply`."""
        return 0


@dataclass(frozen=True)
class IntegerArithmetic(Arithmetic):
    form: blocked.Format = blocked.INT16
    gradient_form: blocked.Format = blocked.INT16
    packs = True

    @functools.cached_property
    def backward(self) -> "IntegerArithmetic":
        return replace(self, form=self.gradient_form)

    @property
    def fine(self) -> "IntegerArithmetic":
        return replace(self, gradient_form=self.form)

    def right(self, b_KN: Tensor) -> blocked.BlockedMatrix:
        return blocked.pack(self.form, b_KN)

    def multiply(self, a_MK: Tensor, b: Any, out_MN: Tensor, onto_MN: Tensor | None = None) -> None:
        blocked.multiply(a_MK, b, out_MN, onto_MN)

    def right_bytes(self, depth: int, columns: int) -> int:
        return blocked.packed_bytes(self.form, depth, columns)

    def work_bytes(self, rows: int, depth: int, columns: int) -> int:
        return 0 if is_native() else 4 * rows * (depth + columns)


class HalfArithmetic(Arithmetic):
    """Operands and each product are rounded to a 16-bit float, as under torch's autocast. Sums of products are not."""

    packs = True

    def right(self, b_KN: Tensor) -> Any:
        if b_KN.stride(1) != 1 and b_KN.stride(0) == 1:
            return self.right(b_KN.T).T
        return empty(*b_KN.shape, dtype=self.dtype).copy_(b_KN)

    def multiply(self, a_MK: Tensor, b: Any, out_MN: Tensor, onto_MN: Tensor | None = None) -> None:
        _set_sum(out_MN, torch.mm(self.right(a_MK), b, out=empty(*out_MN.shape, dtype=self.dtype)), onto_MN)

    def right_bytes(self, depth: int, columns: int) -> int:
        return 2 * depth * columns

    def work_bytes(self, rows: int, depth: int, columns: int) -> int:
        return 2 * rows * (depth + 3 * columns)  # torch widens the part in order to add it


@dataclass(frozen=True)
class Float8Arithmetic(HalfArithmetic):
    """The blocks' products take 8-bit floats, with one scale for each operand. All others are in bfloat16."""

    left_dtype: torch.dtype = torch.float8_e4m3fn

    @functools.cached_property
    def backward(self) -> "Float8Arithmetic":
        """Gradients need range more than precision."""
        return replace(self, left_dtype=torch.float8_e5m2)

    @property
    def fine(self) -> HalfArithmetic:
        return HalfArithmetic(self.dtype)

    def right(self, b_KN: Tensor) -> float8.Scaled:
        return float8.scaled(b_KN.T, torch.float8_e4m3fn)

    def multiply(self, a_MK: Tensor, b: Any, out_MN: Tensor, onto_MN: Tensor | None = None) -> None:
        part = float8.product(float8.scaled(a_MK, self.left_dtype), b)
        _set_sum(out_MN, part[: len(out_MN), : out_MN.shape[1]], onto_MN)

    def work_bytes(self, rows: int, depth: int, columns: int) -> int:
        return 14 * max(rows, columns) * depth + 2 * rows * columns  # rounding goes through three float32 copies


def _set_sum(out_MN: Tensor, part_MN: Tensor, onto_MN: Tensor | None) -> None:
    if onto_MN is None:
        out_MN.copy_(part_MN)
    else:
        torch.add(onto_MN, part_MN, out=out_MN)


FLOAT = Arithmetic()
ARITHMETICS = {
    "fp32": FLOAT,
    "int": IntegerArithmetic(),
    "int8": IntegerArithmetic(gradient_form=blocked.INT8),
    "bf16": HalfArithmetic(torch.bfloat16),
    "fp16": HalfArithmetic(torch.float16),
    "fp8": Float8Arithmetic(torch.bfloat16),
}
