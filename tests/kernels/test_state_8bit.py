import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import use_kernel

from shoestring.kernels import library
from shoestring.kernels.optimizer import state_8bit
from shoestring.kernels.optimizer.update import adamw, nesterov

counts = st.sampled_from([1, 15, 256, 257, 4095, 4096, 4097, 40_001])


def values(count, seed=0):
    """Spread over many orders of magnitude, within blocks and between them."""
    chance = torch.Generator().manual_seed(seed)
    sizes = 10 ** torch.randn(-(-count // 256), generator=chance).repeat_interleave(256)[:count]
    return torch.randn(count, generator=chance) ** 3 * sizes * 1e-4


def encoded(x, signed):
    state_8bit.encode(x, data := torch.zeros(state_8bit.coded_bytes(x.numel()), dtype=torch.int8), signed=signed)
    return data


def by_the_formula(data, count, signed):
    groups = -(-count // 4096)
    q, shifts, tops = data.split([4096 * groups, 16 * groups, 4 * groups])
    scales = tops.view(torch.float32).double().repeat_interleave(16) * 2 ** (shifts.view(torch.uint8).double() / -8)
    q, scales = q.double()[:count], scales.repeat_interleave(256)[:count]
    return scales * (q * q.abs() / 127**2 if signed else ((q + 128) / 255) ** 4), scales


@pytest.mark.parametrize("signed", [True, False])
@given(counts)
def test_each_value_gets_the_nearest_code_of_a_tight_scale(kernel, signed, count):
    x = values(count) if signed else values(count).abs()
    expected, scales = by_the_formula(data := encoded(x, signed), count, signed)
    torch.testing.assert_close(state_8bit.decode(data, (count,), signed=signed), expected.float(), rtol=1e-5, atol=0)
    power, steps = (1 / 2, 127) if signed else (1 / 4, 255)
    error = ((x.abs() / scales) ** power - (expected.abs() / scales) ** power) * steps
    assert ((error.abs() < 0.501) | (not signed and expected < 3e-10 * scales)).all()
    assert (x * expected >= 0).all()
    for block, scale in zip(x.split(256), scales[::256], strict=True):
        assert 0.9999 < scale / block.abs().max() < 2 ** (1 / 8) + 1e-4


def test_zero_stays_zero_and_a_small_second_moment_does_not_become_it(kernel):
    x = torch.zeros(9000)
    assert not state_8bit.decode(
        torch.zeros(state_8bit.coded_bytes(9000), dtype=torch.int8), (9000,), signed=False
    ).any()
    x[:2] = torch.tensor([1.0, 1e-20])
    assert state_8bit.decode(encoded(x, False), (9000,), signed=False).nonzero().flatten().tolist() == [0, 1]


@given(counts)
def test_a_fused_update_is_the_float_one_between_decoding_and_encoding(kernel, count):
    options = {"count": 3, "lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "decay": 0.1, "clip": 0.5}
    gradient, weights = values(count, 1), torch.ones(2, count)
    state = [encoded(values(count, 2), True), encoded(values(count, 2) ** 2, False), encoded(values(count, 3), True)]
    floats = [state_8bit.decode(data, (count,), signed=index != 1) for index, data in enumerate(state)]
    for weight, (mean, square, _) in zip(weights, (state, floats), strict=True):
        adamw(weight, gradient, mean, square, **options)
    assert torch.equal(*weights)
    found, expected = (nesterov(gradient.clone(), each[2], beta=0.95, clip=0.5) for each in (state, floats))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6 * float(expected.abs().max()))
    for index, (data, exact) in enumerate(zip(state, floats, strict=True)):
        assert (data[:count].int() - encoded(exact, index != 1)[:count]).abs().max() <= 1


@given(counts, st.integers(0, 2**63 - 1))
def test_stochastic_rounding_picks_a_neighbour_alike_on_every_kernel(monkeypatch, count, seed):
    x, results = values(count), []
    for name in library.available():
        use_kernel(monkeypatch, name)
        results.append(state_8bit.round_stochastically(x.clone(), seed))
    assert all(torch.equal(result, results[0]) for result in results)
    assert torch.equal(results[0].bfloat16().float(), results[0])
    assert ((results[0] - x).abs() <= x.abs() / 128).all()
