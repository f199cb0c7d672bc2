"""The tensor types of GGUF files, and turning their rows into float32.

Shapes: R = rows, C = columns, B = bytes of a row.
"""

import gguf
import numpy as np
import torch
from torch import Tensor

from shoestring.kernels.buffers import host_empty
from shoestring.kernels.library import REFERENCE, Kernel, kernel, require_shape

# The types that csrc/ggml_blocks.h reads, and their numbers there and in a file.
TYPES = {
    name: gguf.GGMLQuantizationType[name]
    for name in "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
}
_REFERENCE_WEIGHTS = 2**17  # at once, which bounds numpy's temporary arrays
_dequantize = Kernel("ggml_dequantize", "v nBnnF")


def block_size(kind: str) -> int:
    """A row's length must be a multiple of this many weights."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


def row_bytes(kind: str, columns: int) -> int:
    return gguf.quant_shape_to_byte_shape((columns,), gguf.GGMLQuantizationType[kind])[0]


def dequantize(kind: str, blocks_RB: Tensor, columns: int, out_RC: Tensor | None = None) -> Tensor:
    """Return the float32 weights of rows of int8 bytes, on their device. `out_RC`, if given, is on the CPU."""
    rows = len(blocks_RB)
    require_shape((rows, row_bytes(kind, columns)), blocks_RB)
    require_shape((rows, columns), out_RC)
    result_RC = host_empty(rows, columns) if out_RC is None else out_RC
    host_RB = blocks_RB.cpu().contiguous()
    if kernel() == REFERENCE or kind not in TYPES:
        _dequantize_in_numpy(kind, host_RB, result_RC)
    else:
        _dequantize(TYPES[kind], host_RB, rows, columns, result_RC)
    return result_RC.to(blocks_RB.device)


def _dequantize_in_numpy(kind: str, blocks_RB: Tensor, out_RC: Tensor) -> None:
    height = max(1, _REFERENCE_WEIGHTS // out_RC.shape[1])
    with np.errstate(invalid="ignore"):  # an infinite scale gives NaN, as in the native kernel
        for blocks, out in zip(blocks_RB.split(height), out_RC.split(height), strict=True):
            out.numpy()[:] = gguf.dequantize(blocks.view(torch.uint8).numpy(), gguf.GGMLQuantizationType[kind])
