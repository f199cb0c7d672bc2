"""Our quantizers against the gguf package's. test_llama_cpp.py compares the k-quants with llama-quantize."""

import gguf
import numpy as np
import pytest
import torch

from shoestring.kernels.frozen.ggml_quantize import BLOCK_TYPES, quantize, with_codes


def matrix():
    """With heavy tails, and a number of groups that fills no whole vector."""
    generator = torch.Generator().manual_seed(0)
    return 0.05 * torch.randn(13, 768, generator=generator) * torch.randn(13, 768, generator=generator).mul(0.3).exp()


def awkward_rows():
    ramp = torch.linspace(0, 1, 256)
    spike = torch.zeros(256).index_fill_(0, torch.tensor([7]), 300.0)
    return torch.stack([0 * ramp, 0 * ramp + 0.5, 0 * ramp - 0.5, ramp, -ramp, ramp + 3, -ramp - 3, spike, -spike])


def restored(kind, rows):
    return torch.from_numpy(gguf.dequantize(rows.numpy().view(np.uint8), gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q5_1", "Q8_0"])
def test_simple_types_have_the_bytes_of_the_gguf_package(kind):
    for weights in (matrix(), awkward_rows(), matrix().bfloat16().float()):
        expected = gguf.quantize(weights.numpy(), gguf.GGMLQuantizationType[kind])
        np.testing.assert_array_equal(quantize(kind, weights).numpy().view(np.uint8), expected)


# The relative errors are those of llama.cpp's own quantizers on this matrix.
@pytest.mark.parametrize(("kind", "error"), [("Q4_K", 0.07741), ("Q5_K", 0.03895), ("Q6_K", 0.01928)])
def test_k_quants_are_as_close_as_those_of_llama_cpp(kernel, kind, error):
    weights = matrix()
    found = restored(kind, quantize(kind, weights))
    assert (found - weights).norm() / weights.norm() == pytest.approx(error, rel=0.005)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_hold_constant_one_sided_and_spiked_rows(kernel, kind):
    weights = awkward_rows()
    errors = (restored(kind, quantize(kind, weights)) - weights).abs().amax(1)
    assert (errors <= weights.abs().amax(1) / 2 ** BLOCK_TYPES[kind].bits * 1.5).all()


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_new_codes_count_steps_of_the_old_scales(kind):
    rows = quantize(kind, matrix())
    codes = torch.randint(2 ** BLOCK_TYPES[kind].bits, matrix().shape, dtype=torch.uint8)
    zero, one = (restored(kind, with_codes(kind, rows, torch.full_like(codes, code))) for code in (0, 1))
    assert (one != zero).all()
    found = restored(kind, with_codes(kind, rows, codes))
    torch.testing.assert_close(found, zero + codes * (one - zero), rtol=0, atol=1e-5)
