import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from shoestring.kernels.products import ternary

tokens, sides, seeds = st.integers(1, 300), st.integers(1, 600), st.integers(0, 2**31)


def unscaled(values):
    return ternary.Quantized(torch.nn.functional.pad(values, (0, -values.shape[1] % 4)), torch.ones(len(values)))


def packed(weights, transposed):
    return ternary.pack((weights + 1).T.contiguous() if transposed else weights + 1, transposed=transposed)


@given(tokens, sides, sides, st.booleans(), seeds)
@example(97, 513, 259, True, 0)
@example(192, 1100, 512, False, 0)
@example(1, 2100, 530, False, 0)
@example(40, 70, 37, True, 0)
def test_the_product_equals_the_integer_product(kernel, count, outputs, inputs, transposed, seed):
    chance = torch.Generator().manual_seed(seed)
    x = torch.randint(-128, 128, (count, inputs), generator=chance, dtype=torch.int8)
    w = torch.randint(-1, 2, (outputs, inputs), generator=chance, dtype=torch.int8)
    assert torch.equal(ternary.product(unscaled(x), packed(w, transposed)).long(), x.long() @ w.long().T)


@pytest.mark.parametrize("inputs", [252, 253, 255, 256, 257, 11008])
@pytest.mark.parametrize("tokens", [8, 32])
def test_extreme_values_do_not_overflow(kernel, tokens, inputs):
    x = torch.tensor([[-128], [127], [-127], [0]], dtype=torch.int8).repeat(tokens // 4, inputs)
    w = torch.tensor([[1], [-1], [0]], dtype=torch.int8).repeat(23, inputs)
    assert torch.equal(ternary.product(unscaled(x), packed(w, False)).long(), x.long() @ w.long().T)


@given(tokens, sides, st.sampled_from([1e-9, 1.0, 1e20]), seeds)
def test_rows_are_rounded_as_the_formula_says(kernel, count, inputs, size, seed):
    x = size * torch.randn(count, inputs, generator=torch.Generator().manual_seed(seed))
    factors = torch.tensor(127.0) / x.abs().amax(1, keepdim=True).clamp(min=1e-5)
    values, scales = ternary.quantize(x, floor=1e-5)
    assert torch.equal(values[:, :inputs].float(), (x * factors).round())
    assert not values[:, inputs:].any()
    assert torch.equal(scales, 1 / factors[:, 0])


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_value_is_not_rounded_away(kernel, poison):
    x = torch.ones(3, 40)
    x[1, 7] = poison
    y = ternary.product(ternary.quantize(x, floor=1e-5), packed(torch.ones(5, 40, dtype=torch.int8), False))
    assert y.isfinite().all(dim=1).tolist() == [True, False, True]
    dw = torch.empty(40, 40)
    ternary.weight_gradient(x, ternary.quantize(torch.ones(3, 40), floor=1e-5), dw, accumulate=False)
    assert not dw[7].isfinite().any()


@given(st.integers(1, 600), st.integers(1, 150), st.integers(1, 150), st.booleans(), seeds)
@example(512, 96, 128, True, 0)
def test_the_weight_gradient_is_good_to_sixteen_bits(kernel, count, outputs, inputs, accumulate, seed):
    chance = torch.Generator().manual_seed(seed)
    x = ternary.quantize(torch.randn(count, inputs, generator=chance), floor=1e-5)
    dy = torch.randn(count, outputs + 5, generator=chance)[:, 2:-3]
    dw = torch.full((outputs, inputs), 1.0 if accumulate else float("nan"))
    ternary.weight_gradient(dy, x, dw, accumulate=accumulate)
    scaled, values = dy.double() * x.scales_T[:, None], x.values_TK[:, :inputs].double()
    worst_rounding = scaled.abs().amax(0)[:, None] / 32767 / 2 * values.abs().sum(0)
    assert ((dw - accumulate * 1.0 - scaled.T @ values).abs() <= 1.05 * worst_rounding + 1e-6).all()


def test_the_weight_gradient_does_not_overflow(kernel):
    dw, x = torch.empty(50, 70), torch.full((700, 70), -128, dtype=torch.int8)
    ternary.weight_gradient(torch.full((700, 50), -3.0), unscaled(x), dw, accumulate=False)
    torch.testing.assert_close(dw, torch.full((50, 70), 700 * 128 * 3.0))


def test_wrong_shapes_and_types_never_reach_native_code(kernel):
    w = packed(torch.ones(5, 40, dtype=torch.int8), False)
    with pytest.raises(ValueError, match="expected shape"):
        ternary.product(unscaled(torch.ones(3, 36, dtype=torch.int8)), w)
    if kernel != "torch":
        with pytest.raises(TypeError, match="contiguous"):
            ternary.quantize(torch.ones(40, 3).T, floor=1e-5)
