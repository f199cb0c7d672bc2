import gguf
import numpy as np
import pytest
import torch

from shoestring.kernels.frozen import ggml, rows


def expected(kind, blocks):
    with np.errstate(invalid="ignore"):
        return gguf.quants.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[kind])


@pytest.mark.parametrize("kind", ggml.TYPES)
def test_any_bytes_dequantize_to_the_values_of_the_gguf_package(kernel, kind):
    number = gguf.GGMLQuantizationType[kind]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[number]
    columns = 37 * block_weights
    blocks = np.random.default_rng(number).integers(-128, 128, (9, 37 * block_bytes), dtype=np.int8)
    assert ggml.row_bytes(kind, columns) == blocks.shape[1]
    want = expected(kind, blocks)
    got = ggml.dequantize(kind, torch.from_numpy(blocks), columns).numpy()
    finite = np.isfinite(want)
    assert finite.mean() > 0.8
    assert np.array_equal(np.isfinite(got), finite)
    assert np.array_equal(got[finite], want[finite])


def test_every_float16_is_widened_exactly(kernel):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(4, -1)
    got = ggml.dequantize("F16", halves.view(torch.int8), 2**14)
    torch.testing.assert_close(got, halves.view(torch.float16).float(), rtol=0, atol=0, equal_nan=True)


def test_rows_of_the_wrong_length_are_refused():
    with pytest.raises(ValueError, match="not a multiple"):
        ggml.row_bytes("Q4_K", 576)
    with pytest.raises(ValueError, match="expected shape"):
        ggml.dequantize("Q4_K", torch.zeros(2, 143, dtype=torch.int8), 256)


@pytest.mark.parametrize("kind", ggml.TYPES)
def test_a_lone_token_is_multiplied_as_one_among_guesses_is(kernel, kind):
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = 3 if block_weights > 1 else 101
    blocks = np.random.default_rng(0).integers(0, 60, (19, count * block_bytes), dtype=np.int8)  # all are finite
    blocks[:, 0] += 64 * (kind == "MXFP4")  # or its products would be subnormal
    x = torch.randn(2, count * block_weights, generator=torch.Generator().manual_seed(0))
    rows.matvec(x[:1], kind, torch.from_numpy(blocks), alone := torch.empty(1, 19))
    rows.matvec(x, kind, torch.from_numpy(blocks), together := torch.empty(2, 19))
    w = torch.from_numpy(expected(kind, blocks)).double()
    assert ((alone[0] - w @ x[0].double()).abs() <= 1e-6 * (w.abs() @ x[0].abs().double())).all()
    assert kernel == "torch" or torch.equal(alone[0], together[0])
