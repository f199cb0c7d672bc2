"""The orthonormal Walsh-Hadamard transform, and rounding activations after it (BitNet v2, Wang et al. 2025).

A row whose length is no power of two is cut into equal blocks that are. Shapes: T = tokens, K = inputs.
"""

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native
from shoestring.kernels.products.ternary import Quantized, quantize

_HADAMARD = Kernel("hadamard", "v Fnnn")
_HADAMARD_QUANTIZE = Kernel("hadamard_quantize", "v FnnnnxBFF")


def block_size(inputs: int) -> int:
    return inputs & -inputs


def transform(x_TK: Tensor) -> Tensor:
    """In place. It is its own inverse and its own transpose."""
    block = block_size(x_TK.shape[1])
    half = 1
    if is_native():
        _HADAMARD(x_TK, *x_TK.shape, block)
        return x_TK
    while half < block:
        first, second = x_TK.view(-1, 2, half).unbind(1)
        difference = torch.sub(first, second, out=empty(*first.shape))
        first.add_(second)
        second.copy_(difference)
        half *= 2
    return x_TK.mul_(block**-0.5)


def rounded(x_TK: Tensor, *, turned: bool, bits: int, floor: float) -> Quantized:
    """At 4 bits the integers run from -8 to 7, in steps of a row's mean magnitude over sqrt(7)."""
    tokens, inputs = x_TK.shape
    if not is_native():
        x_TK = transform(empty(tokens, inputs).copy_(x_TK)) if turned else x_TK
        if bits == 8:
            return quantize(x_TK, floor=floor)
    values_TK = empty(tokens, -(-inputs // 4) * 4, dtype=torch.int8)
    scales_T = empty(tokens)
    if is_native():
        block = block_size(inputs) if turned else 1
        scratch = empty(torch.get_num_threads(), inputs)
        _HADAMARD_QUANTIZE(x_TK, tokens, inputs, block, bits, floor, values_TK, scales_T, scratch)
        return Quantized(values_TK, scales_T)
    work_TK = torch.abs(x_TK, out=empty(tokens, inputs))
    factors_T = 7**0.5 / work_TK.mean(1).clamp_(min=floor)
    values_TK[:, :inputs] = torch.mul(x_TK, factors_T[:, None], out=work_TK).round_().clamp_(-8, 7)
    values_TK[:, inputs:] = 0
    return Quantized(values_TK, factors_T.reciprocal_())
