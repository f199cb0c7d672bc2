import torch
from hypothesis import given
from hypothesis import strategies as st
from support import use_kernel

from shoestring.kernels import library
from shoestring.kernels.optimizer import fp8

SIZES = [(m if e == 0 else 16 + m) * 2.0 ** (max(e, 1) - 12) for e in range(8) for m in range(16)]
VALUES = torch.tensor([*SIZES, *(-size for size in SIZES)])


def rounded(x, seed=0):
    fp8.round_into(codes := torch.empty(x.shape, dtype=torch.uint8), x.clone(), seed)
    return codes


def test_each_code_is_a_float_of_three_and_four_bits_and_is_kept(kernel):
    codes = torch.arange(256).to(torch.uint8)
    assert torch.equal(fp8.widened(codes), VALUES)
    assert torch.equal(torch.from_numpy(fp8.FLOAT8_VALUES), VALUES)
    assert torch.equal(rounded(VALUES), codes)
    assert fp8.widened(rounded(torch.tensor([5.0, -1e9, 0.97]))).tolist() == [31 / 32, -31 / 32, 31 / 32]


def test_rounding_picks_a_neighbour_and_on_average_loses_nothing(kernel):
    for value in (1e-5, -0.0077, 0.0079, 0.02, -0.2501):
        found = fp8.widened(rounded(torch.full((100_003,), value), seed=3))
        low, high = VALUES[value > VALUES].max(), VALUES[value < VALUES].min()
        assert set(found.tolist()) == {float(low), float(high)}
        assert abs(found.double().mean() - value) < 0.005 * (high - low)


@given(st.sampled_from([1, 7, 128, 129, 700]), st.integers(0, 2**63 - 1))
def test_every_kernel_stores_the_same_bytes(monkeypatch, columns, seed):
    x, results = torch.randn(5, columns, generator=torch.Generator().manual_seed(seed)) * 0.03, []
    for name in library.available():
        use_kernel(monkeypatch, name)
        results.append((rounded(x, seed), fp8.encode_int4(x)))
    for result in results:
        assert all(map(torch.equal, result, results[0]))


@given(st.sampled_from([1, 7, 128, 129, 700]))
def test_a_gradient_is_within_a_fourteenth_of_its_blocks_largest(kernel, columns):
    x = torch.randn(4, columns) * torch.tensor([[1e-9], [1.0], [0.0], [1e6]])
    found = fp8.decode_int4(fp8.encode_int4(x), columns)
    for block, back in zip(x.split(128, 1), found.split(128, 1), strict=True):
        assert ((block - back).abs() <= block.abs().amax(1, keepdim=True) / 13.99).all()
