import copy
import gc
import weakref

import pytest
import torch
from support import random_batch, small_job, started_engine, stored
from torch import nn

from shoestring.nn import Checkpoint8bit
from shoestring.nn.activations import Int8Codec


def rounded(x):
    """By blocks of 64 in the last dimension."""
    scales = [block.abs().amax(-1, keepdim=True) / 127 for block in x.split(64, -1)]
    return torch.cat(
        [(block / scale).round() * scale for block, scale in zip(x.split(64, -1), scales, strict=True)], -1
    )


@pytest.mark.parametrize("width", [6, 64, 200, 576])
def test_an_input_is_kept_in_int8_blocks_and_nothing_is_unaccounted_for(kernel, width):
    x, codec = torch.randn(33, width, generator=torch.Generator().manual_seed(0)), Int8Codec(width)
    kept, seen, lost = codec.split(x.clone())
    assert (kept.dtype, kept.nbytes) == (torch.int8, round(codec.size * x.nbytes))
    assert torch.equal(codec.restore(kept, width), seen)
    torch.testing.assert_close(seen, rounded(x))
    torch.testing.assert_close(seen + lost, x)


@pytest.mark.parametrize("fewer", [8, 16])
def test_fewer_bits_change_a_step_only_slightly_and_evaluation_not_at_all(fewer):
    results = []
    for bits in (32, fewer):
        job = small_job(activation_bits=bits)[1]
        engine, batch = started_engine(job), random_batch(job, 0)
        engine.gradients(batch)
        results.append((stored(engine.store, [weight.gradient for weight in job.model.weights]), engine.loss(batch)))
    (expected, exact), (found, loss) = results
    assert loss == exact
    assert 1e-4 < max((found[name] - expected[name]).norm() / expected[name].norm() for name in expected) < 0.02


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(128, 256), nn.Dropout(0.5), nn.GELU(), nn.Linear(256, 128))

    def forward(self, x, shift, *, factor):
        return x + factor * self.inner(x + shift)


@pytest.mark.parametrize("residual", [False, True])
def test_the_wrapper_equals_its_module_on_the_rounded_input_dropout_included(residual):
    torch.manual_seed(0)
    block, start, results = Block(), torch.randn(3, 5, 128), []
    for wrapped in (True, False):
        module, x, shift = copy.deepcopy(block), start.clone().requires_grad_(), torch.ones(128, requires_grad=True)
        torch.manual_seed(1)
        if wrapped:
            y = Checkpoint8bit(module, residual=residual)(x, shift, factor=2)
        else:
            lost = (x - rounded(x)).detach()
            y = module(x - lost, shift, factor=2) + lost * residual
        y.square().sum().backward()
        results.append([y, x.grad, shift.grad, *(p.grad for p in module.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert torch.equal(Checkpoint8bit(block).eval()(start, 0, factor=2), block(start, 0, factor=2))


def test_the_wrapper_lets_the_float_input_go():
    leaf = torch.randn(64, 128, requires_grad=True)
    x = leaf + 1
    storage, y = weakref.ref(x.untyped_storage()), Checkpoint8bit(Block(), residual=True)(x, 0, factor=1)
    del x
    gc.collect()
    assert storage() is None
    y.sum().backward()
    assert leaf.grad.any()
