import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from shoestring.kernels import rows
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
