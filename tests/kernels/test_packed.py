import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoestring.kernels.frozen import ggml, ggml_quantize, packed, references, rows

SHAPES = st.tuples(st.integers(1, 110), st.sampled_from([1, 7, 48, 64, 200, 576, 1100]), st.integers(1, 200))


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def product(x, matrix, **more):
    packed.forward(packed.round_inputs(x), matrix, y := torch.empty(len(x), len(matrix)), **more)
    return y


def gradient(dy, matrix, columns, **more):
    dx = torch.empty(len(dy), references.padded(columns))
    packed.backward(dy, matrix, dx, accumulate=False, **more)
    return packed.unrotate(dx, columns)


@given(SHAPES)
def test_the_rotation_keeps_products_and_is_undone(kernel, shape):
    x = randn(0, shape[0], shape[1])
    rotated = packed.rotate(x)
    torch.testing.assert_close(rotated, references.rotate(x))
    assert error(rotated @ rotated.T, x @ x.T) < 1e-5
    torch.testing.assert_close(packed.unrotate(rotated, shape[1]), x)


def test_the_rotation_spreads_an_outlier_and_a_mean(kernel):
    assert packed.rotate(torch.eye(960)).abs().max() == 1 / 8
    assert packed.rotate(torch.ones(1, 960)).abs().max() == pytest.approx(1)


@given(SHAPES)
def test_both_products_are_within_three_percent_of_floats(kernel, shape):
    tokens, columns, outputs = shape[0] + 8, shape[1], shape[2] + 8
    x, w, dy = randn(0, tokens, columns), randn(1, outputs, columns), randn(2, tokens, outputs)
    x[:, 0] *= 30  # as trained models have
    w *= randn(3, outputs, 1).mul(0.3).exp()
    matrix = packed.pack_floats(w)
    assert error(rows.unpack(packed.KIND, matrix, columns), w) < 0.015
    assert error(product(x, matrix), x @ w.T) < 0.03
    assert error(gradient(dy, matrix, columns), dy @ w) < 0.03


@pytest.mark.parametrize("pattern", ["equal", "opposite", "spikes", "pairs", "one half"])
def test_no_sum_of_16_bits_overflows_on_the_worst_inputs(kernel, pattern):
    """Rotated rows that point the same way. A wrapped or saturated sum would be off by far more than rounding is."""
    places = torch.arange(256)
    patterns = {"spikes": places % 64 == 0, "pairs": places % 64 < 2, "one half": places % 4 < 2}
    row = patterns.get(pattern, places >= 0).float()
    w = references.unrotate(torch.outer(row, row) + 1e-3, 256).contiguous()
    sign = -1 if pattern == "opposite" else 1
    matrix = packed.pack_floats(w)
    assert error(product(sign * w, matrix), sign * w @ w.T) < 0.03
    assert error(gradient(sign * row[None], matrix, 256), sign * row[None] @ w) < 0.03


@given(SHAPES)
def test_the_products_are_those_of_the_references_integers(kernel, shape):
    tokens, columns, outputs = shape
    x, dy = randn(0, tokens, columns), randn(2, tokens, outputs)
    matrix = packed.pack_floats(w := randn(1, outputs, columns))
    whole, scales, limits = references.split_rows(matrix)
    expected = references.split_rows(references.pack_rows(w))
    assert (whole != expected[0]).float().mean() < 0.002  # ties
    torch.testing.assert_close((scales, limits), expected[1:], rtol=2e-3, atol=0)
    x_whole, x_scales = references.round_tokens(references.rotate(x))
    assert error(product(x, matrix), (x_whole * x_scales[:, None]) @ (whole * scales[:, None]).T) < 1e-3
    dy_whole, dy_scales = references.round_tokens(dy * scales, limits)
    dx = references.unrotate((dy_whole * dy_scales[:, None])[:, :outputs] @ whole, columns)
    assert error(gradient(dy, matrix, columns), dx) < 1e-3


@given(SHAPES, st.sampled_from([16, 48]))
def test_an_adapters_products_are_added_in_floats(kernel, shape, rank):
    tokens, columns, outputs = shape
    x, dy, onto = randn(0, tokens, columns), randn(1, tokens, outputs + 3)[:, 3:], randn(2, tokens, outputs)
    h, up, down = randn(3, tokens, 2 * rank)[:, rank:], randn(4, outputs, rank), randn(5, rank, columns)
    matrix = packed.pack_floats(randn(6, outputs, columns))
    found = product(x, matrix, onto_TR=onto, thin=packed.Thin(h, up))
    assert error(found, product(x, matrix) + onto + h @ up.T) < 1e-5
    found = gradient(dy, matrix, columns, thin=packed.Thin(h, packed.rotate(down)))
    assert error(found, gradient(dy, matrix, columns) + h @ down) < 1e-5
    dh = torch.empty_strided(h.shape, h.stride())
    dup = packed.up_backward(dy, h, up, dh)
    assert max(error(dup, dy.T @ h), error(dh, dy @ up)) < 1e-5
    assert error(packed.down_backward(packed.round_inputs(x), dh.contiguous(), columns, 3.0), 3 * dh.T @ x) < 0.02


def test_a_tokens_result_depends_neither_on_the_others_nor_on_the_threads(kernel):
    x, matrix = randn(0, 200, 320), packed.pack_floats(randn(1, 320, 320))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        whole = product(x, matrix)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(product(x[37:90], matrix), whole[37:90])


def test_zeros_give_zeros_and_a_nan_is_not_lost(kernel):
    x, w = randn(0, 3, 64), randn(1, 2, 64)
    x[0], x[1, 5], w[0] = 0, torch.nan, 0
    y = product(x, packed.pack_floats(w))
    assert y[0].tolist() == [0, 0]
    assert y[1].isnan().all()
    assert y[2, 0] == 0


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q6_K"])
def test_ggml_rows_multiply_as_their_floats_do(kernel, kind):
    blocks, x = ggml_quantize.quantize(kind, randn(0, 70, 512)), randn(1, 3, 512)
    w = ggml.dequantize(kind, blocks, 512)
    assert torch.equal(packed.pack_rows(kind, blocks, 512), packed.pack_floats(w))
    rows.matvec(x, kind, blocks, y := torch.empty(3, 75)[:, 5:])
    assert error(y, x @ w.T) < 1e-5


@pytest.mark.parametrize("kind", [packed.KIND, "Q8_0"])
@pytest.mark.parametrize("sharpness", [0.0, 2.0, 6.0])
def test_the_sparse_gradient_keeps_the_mass_that_it_does_not_visit(kernel, kind, sharpness):
    w = randn(0, 9000, 96) + 2  # embeddings share a direction, which dropping small entries would get wrong
    matrix = packed.pack_floats(w) if kind == packed.KIND else ggml_quantize.quantize(kind, w)
    g = (sharpness * randn(1, 5, 9000)).softmax(1) - torch.eye(5, 9000)
    dx = torch.zeros(5, rows.stored_width(kind, 96))
    rows.sparse_backward(g, kind, matrix, 2**-12, dx)
    assert error(rows.as_plain(kind, dx, 96), g @ rows.unpack(kind, matrix, 96)) < 0.015


@given(SHAPES)
def test_a_few_tokens_get_the_bits_that_they_get_among_many(kernel, shape):
    columns, outputs = shape[1:]
    x, matrix = randn(0, 9, columns), packed.pack_floats(randn(1, outputs, columns))
    h, up, onto = randn(2, 9, 16), randn(3, outputs, 16), randn(4, 9, outputs)
    many = product(x, matrix, onto_TR=onto, thin=packed.Thin(h, up))
    few = product(x[:3], matrix, onto_TR=onto[:3], thin=packed.Thin(h[:3], up))
    tolerance = 1e-4 if kernel == "torch" else 0
    torch.testing.assert_close(few, many[:3], rtol=tolerance, atol=tolerance)
