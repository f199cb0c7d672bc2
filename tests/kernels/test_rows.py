import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from shoestring.kernels import activations, rows
from shoestring.kernels.products import ternary

tokens, widths, seeds = st.integers(1, 150), st.integers(1, 300), st.integers(0, 2**31)


def noise(seed, *shapes):
    chance = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=chance) for shape in shapes]


def assert_near(found, expected, atol=2e-5):
    torch.testing.assert_close(found, expected.float(), rtol=2e-5, atol=atol)


@given(tokens, st.integers(4, 300), seeds)
@example(200, 256, 0)
def test_rms_norm_and_its_gradients(kernel, count, width, seed):
    x, dy, dskip, gain = noise(seed, *3 * [(count, width)], width)
    leaves = [x.double().requires_grad_(), gain.double().requires_grad_()]
    expected = functional.rms_norm(leaves[0], [width], leaves[1], eps=1e-5)
    dx, dgain = torch.autograd.grad(expected, leaves, dy.double())
    assert_near(rows.rms_norm(x, gain, 1e-5), expected)
    found = rows.rms_norm_backward(x, gain, 1e-5, dy, dskip)
    assert_near(found[0], dx + dskip)
    assert_near(found[1], dgain)
    assert_near(rows.rms_norm_backward(x, gain, 1e-5, dy, None)[0], dx)


@pytest.mark.parametrize(("count", "width"), [(1, 5), (150, 301)])
def test_layer_norm_and_its_gradients(kernel, count, width):
    x, dy, more_dy, dskip, gain, bias = noise(0, *4 * [(count, width)], width, width)
    x += 3
    leaves = [each.double().requires_grad_() for each in (x, gain, bias)]
    expected = functional.layer_norm(leaves[0], [width], *leaves[1:], eps=1e-5)
    gradients = torch.autograd.grad(expected, leaves, (dy + more_dy).double())
    assert_near(rows.layer_norm(x, gain, bias, 1e-5), expected)
    assert_near(rows.layer_norm(x, gain, None, 1e-5), expected - bias)
    for found, wanted in zip(rows.layer_norm_backward(x, gain, 1e-5, dy, more_dy, None), gradients, strict=True):
        assert_near(found, wanted, atol=1e-4)
    assert_near(rows.layer_norm_backward(x, gain, 1e-5, dy + more_dy, None, dskip)[0], gradients[0] + dskip)


ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_an_activation_and_its_gradient_alone_and_as_a_gate(kernel, kind):
    for is_gate in (False, True):
        x, dy = noise(0, (7, 602), (7, 301))
        x[:, :301] *= torch.tensor([0, 0.01, 1, 2, 4, 30, 3000])[:, None]
        leaf = x.double().requires_grad_()
        expected = ACTIVATIONS[kind](leaf[:, :301]) * (leaf[:, 301:] if is_gate else 1)
        gate, value = x[:, :301], x[:, 301:] if is_gate else None
        assert_near(activations.activate(kind, gate, value), expected, atol=2e-6)
        activations.activate_backward(kind, gate, value, dy)
        columns = 602 if is_gate else 301
        assert_near(x[:, :columns], torch.autograd.grad(expected, leaf, dy.double())[0][:, :columns])


@given(tokens, widths, st.sampled_from([1, 100]), seeds)
def test_swiglu_and_its_gradient(kernel, count, width, size, seed):
    x, dy = noise(seed, (count, 2 * width), (count, width))
    x[:, :width] *= size
    leaf = x.double().requires_grad_()
    expected = functional.silu(leaf[:, :width]) * leaf[:, width:]
    assert_near(rows.swiglu(x), expected)
    assert_near(rows.swiglu_backward(x, dy), torch.autograd.grad(expected, leaf, dy.double())[0], atol=1e-4)


@given(tokens, st.integers(1, 2000), st.sampled_from([1, 50]), seeds)
def test_cross_entropy_and_its_gradient(kernel, count, vocab, size, seed):
    logits = size * noise(seed, (count, vocab))[0]
    targets = torch.randint(vocab, (count,), generator=torch.Generator().manual_seed(seed))
    targets[::3] = -1
    leaf = logits.double().requires_grad_()
    expected = functional.cross_entropy(leaf, targets, ignore_index=-1, reduction="none")
    assert_near(rows.cross_entropy(logits, targets, 0.25), expected)
    assert_near(logits, torch.autograd.grad(0.25 * expected.sum(), leaf)[0], atol=1e-6)


@given(tokens, widths, seeds)
@example(200, 256, 0)
def test_rounding_on_the_way_out_gives_the_bits_of_rounding_afterwards(kernel, count, width, seed):
    x, wide, gain = noise(seed, (count, width), (count, 2 * width), width)
    for fused, floats in (
        (rows.rounded_rms_norm(x, gain, 1e-5, 1e-5), rows.rms_norm(x, gain, 1e-5)),
        (rows.rounded_swiglu(wide, 1e-5), rows.swiglu(wide)),
    ):
        assert all(map(torch.equal, fused, ternary.quantize(floats, floor=1e-5)))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_a_gate_that_keeps_16_bits_has_the_exact_result_and_the_gradient_at_the_rounded_input(kernel, kind):
    x, dy = noise(0, (9, 2 * 77), (9, 77))
    y, kept = activations.gate(kind, x)
    assert torch.equal(y, activations.activate(kind, *x.chunk(2, dim=1)))
    assert kept.nbytes == x.nbytes // 2
    rounded = x.bfloat16().double().requires_grad_()
    gate, value = rounded.chunk(2, dim=1)
    (expected,) = torch.autograd.grad(ACTIVATIONS[kind](gate) * value, rounded, dy.double())
    assert_near(activations.gate_backward(kind, kept, dy), expected)
