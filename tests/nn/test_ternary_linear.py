import pytest
import torch

from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.nn.ternary import TernaryLinear
from shoestring.nn.weights import Weight, WeightCache
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec


def plain_bitlinear(x, w):
    """BitNet b1.58, as its paper writes it."""
    w_scale, x_scale = w.abs().mean().clamp(min=1e-5), 127 / x.abs().amax(1, keepdim=True).clamp(min=1e-5)
    w_rounded = (w / w_scale).round().clamp(-1, 1) * w_scale
    x_rounded = (x * x_scale).round().clamp(-128, 127) / x_scale
    return (x + (x_rounded - x).detach()) @ (w + (w_rounded - w).detach()).T


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("precision", "dx_error", "dw_error"),
    [("fp32", 1e-6, 1e-6), ("int", 0.02, 1e-4), ("int8", 0.02, 0.03), ("bf16", 0.005, 0.005)],
)
def test_joined_matrices_each_equal_the_formula(kernel, small_tiles, precision, dx_error, dw_error):
    weights = [Weight(Spec(name, (rows, 70)), "matrix", std) for name, rows, std in (("a", 150, 0.02), ("b", 21, 0.05))]
    weight_cache, chance = WeightCache(Store()), torch.Generator().manual_seed(0)
    for weight in weights:
        weight.initialise(weight_cache.store, seed=0)
    x = (torch.randn(300, 70, generator=chance) * torch.logspace(-2, 2, 300)[:, None]).requires_grad_()
    dy = torch.randn(300, 171, generator=chance)
    leaves = [weight_cache.store.read(w.spec, w.spec.rows).clone().requires_grad_() for w in weights]
    expected = torch.cat([plain_bitlinear(x, leaf) for leaf in leaves], dim=1)
    dx, *dws = torch.autograd.grad(expected, [x, *leaves], dy)

    found = TernaryLinear(weights, ARITHMETICS[precision])(x, weight_cache)
    found.backward(dy)
    weight_cache.release()

    assert error(found.detach(), expected.detach()) < 1e-6
    assert error(x.grad, dx) < dx_error
    for weight, dw in zip(weights, dws, strict=True):
        assert error(weight_cache.store.read(weight.gradient, weight.spec.rows), dw) < dw_error


def test_a_token_is_not_affected_by_the_others(kernel):
    weight, weight_cache = Weight(Spec("w", (16, 32)), "matrix", 0.02), WeightCache(Store())
    weight.initialise(weight_cache.store, seed=0)
    linear, x = TernaryLinear([weight], ARITHMETICS["int"]), torch.linspace(-1, 1, 64).view(2, 32)
    assert torch.equal(linear(x, weight_cache)[0], linear(x * torch.tensor([[1.0], [1000.0]]), weight_cache)[0])
