"""The kernels of hybrid models, windows and dropout, against PyTorch written out."""

import itertools

import pytest
import torch
from torch.nn import functional

from shoestring.kernels import dropout
from shoestring.kernels.mixers import attention, convolution, recurrence

LENGTHS = (35, 1, 16)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])
STARTS = torch.tensor([0, *itertools.accumulate(LENGTHS)])


def randoms(*shapes):
    chance = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=chance) for shape in shapes]


def assert_gradients(found, y, leaves, dy):
    for ours, theirs in zip(found, torch.autograd.grad(y, leaves, dy), strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)


def test_the_convolution_is_torchs_on_each_sample(kernel):
    x, weight, dy = randoms((52, 267), (4, 267), (52, 267))
    leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    parts = (functional.pad(part.T, (3, 0)) for part in leaves[0].split(LENGTHS))
    y = torch.cat([functional.conv1d(part, leaves[1].T[:, None], groups=267).T for part in parts])
    torch.testing.assert_close(convolution.convolve(x, weight, POSITIONS), y.detach())
    assert_gradients(convolution.convolve_backward(x, weight, POSITIONS, dy), y, leaves, dy)


@pytest.mark.parametrize("is_delta", [True, False])
def test_the_recurrence_equals_its_form_as_attention(kernel, is_delta):
    q, k, v, decay, beta, dy = randoms((52, 2, 11), (52, 2, 11), (52, 4, 21), (52, 4), (52, 4), (52, 4, 21))
    steps = recurrence.Steps(
        q, functional.normalize(k, dim=2), v, decay.sigmoid(), beta.sigmoid() if is_delta else None
    )
    leaves = [x.clone().requires_grad_() for x in steps if x is not None]
    outputs = []
    for q, k, v, decay, *beta in zip(*(x.transpose(0, 1).split(LENGTHS, dim=1) for x in leaves), strict=True):
        q, k = q.repeat_interleave(2, dim=0), k.repeat_interleave(2, dim=0)
        logs = decay.log().cumsum(1)
        kept = (logs[:, :, None] - logs[:, None]).tril().exp().tril()
        if beta:
            system = (k @ k.mT * kept * beta[0][..., None]).tril(-1)
            v = torch.linalg.solve_triangular(system, v * beta[0][..., None], upper=False, unitriangular=True)
        outputs.append((q @ k.mT * kept @ v).transpose(0, 1))
    y = torch.cat(outputs)
    torch.testing.assert_close(recurrence.recur(steps, STARTS), y.detach(), atol=1e-4, rtol=1e-4)
    assert_gradients(recurrence.recur_backward(steps, STARTS, dy), y, leaves, dy)


@pytest.mark.parametrize(("causal", "window", "share"), [(True, 9, 0), (False, 20, 0), (True, 0, 0.3), (False, 5, 0.3)])
def test_attention_with_a_window_and_dropout(kernel, causal, window, share):
    qkv, dy = randoms((130, 48), (130, 24))
    heads, positions, seeds = attention.Heads(2, 1, 12, causal, window), torch.arange(130), torch.arange(130).int() * 77
    leaf = qkv.clone().requires_grad_()
    q, k, v = leaf.view(130, 4, 12).transpose(0, 1).split([2, 1, 1])
    ahead = positions - positions[:, None]
    visible = (ahead.abs() < (window or 999)) & ((ahead <= 0) | (not causal))
    kept = dropout.mask(dropout.Dropout(share, dropout.seeds_by_head(seeds, 2)), 130, qkv.device)
    y = ((q @ k.mT / 12**0.5).where(visible, -torch.inf).softmax(2) * kept @ v).transpose(0, 1).flatten(1)
    arguments = qkv, positions, attention.rotation_table(130, torch.zeros(6)), heads
    dropping = dropout.Dropout(share, seeds) if share else None
    torch.testing.assert_close(attention.attention(*arguments, dropout=dropping), y.detach(), atol=1e-5, rtol=1e-4)
    assert_gradients([attention.attention_backward(*arguments, dy, dropout=dropping)], y, [leaf], dy)


def test_dropout_drops_its_share_of_every_row_and_column_and_keeps_the_mean(kernel):
    y = dropout.drop(torch.ones(1001, 1003), dropout.Dropout(0.2, torch.arange(1001).int()))
    assert set(y.unique().tolist()) == {0, 1.25}
    assert y.mean() == pytest.approx(1, abs=0.002)
    assert max((y.mean(side) - 1).abs().max() for side in (0, 1)) < 0.08
