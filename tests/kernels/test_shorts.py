import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from shoestring.kernels import shorts, update
from shoestring.kernels.arithmetic import ARITHMETICS

sides, depths, seeds = st.integers(1, 200), st.integers(1, 1200), st.integers(0, 2**31)


def matrix(rows, columns, by_columns, chance):
    """A slice of a wider one, so that its stride is not its width."""
    if by_columns:
        return matrix(columns, rows, False, chance).T
    return torch.randn(rows, columns + 3, generator=chance)[:, 1:-2]


def product(a, b):
    shorts.multiply(a, shorts.pack(b), out := torch.empty(len(a), b.shape[1]))
    return out


@given(sides, depths, sides, st.booleans(), st.booleans(), st.sampled_from([None, "itself", "another"]), seeds)
@example(800, 64, 70, True, False, None, 0)
@example(96, 1024, 600, False, True, "itself", 0)
def test_the_product_is_good_to_its_rounding(kernel, rows, depth, columns, a_turned, b_turned, onto, seed):
    chance = torch.Generator().manual_seed(seed)
    a, b = matrix(rows, depth, a_turned, chance), matrix(depth, columns, b_turned, chance)
    a.mul_(torch.logspace(-9, 9, rows)[:, None])
    whole, other = (torch.randn(rows, columns + 2, generator=chance) for _ in range(2))
    before, out = whole.clone(), whole[:, 1:-1]
    added = {None: None, "itself": out, "another": other[:, 1:-1]}[onto]
    expected = a.double() @ b.double() + (0 if added is None else added.double())
    shorts.multiply(a, shorts.pack(b), out, added)
    # Each value moves by under 1 / 64,000 of its block's length; in a sum, that is 1e-5 of both lengths as a rule.
    allowed = 8e-5 * a.double().norm(dim=1)[:, None] * b.double().norm(dim=0) + 2e-7 * expected.abs()
    assert ((out - expected).abs() <= allowed).all()
    assert torch.equal(whole[:, [0, -1]], before[:, [0, -1]])


@pytest.mark.parametrize("depth", [1, 2, 512, 513, 4000])
@pytest.mark.parametrize("turned", [False, True])
def test_the_worst_cases_do_not_overflow(kernel, depth, turned):
    a = torch.stack([torch.full((depth,), -3.0), torch.eye(1, depth)[0] * 7, torch.zeros(depth)])
    a = a.T.contiguous().T if turned else a
    torch.testing.assert_close(product(a, a.T), a @ a.T, rtol=1e-3, atol=0)


def test_small_probabilities_survive_beside_a_target(kernel):
    """The gradient of the logits: with one scale a row and 12 bits, all of these would round to zero."""
    dy = torch.full((1, 8192), 1 / 8192).index_fill_(1, torch.tensor(5), -1.0)
    others = torch.ones(8192, 1).index_fill_(0, torch.tensor(5), 0.0)
    assert float(product(dy, others)) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("turned", [False, True])
def test_a_non_finite_value_spoils_its_row_or_column_alone(kernel, poison, turned):
    a, b = (torch.ones(40, 40).T if turned else torch.ones(40, 40) for _ in range(2))
    a[1, 7] = b[3, 2] = poison
    spoiled = torch.zeros(40, 40, dtype=torch.bool)
    spoiled[1] = spoiled[:, 2] = True
    assert torch.equal(~product(a, b).isfinite(), spoiled)


@given(st.integers(1, 140), st.integers(1, 140), seeds)
@example(70, 600, 0)
@example(600, 200, 0)
def test_newton_schulz_in_integers_equals_the_formula(kernel, rows, columns, seed):
    gradient = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    u, s, v = torch.linalg.svd(gradient.double() / gradient.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    found, expected = update.orthogonalise(gradient, ARITHMETICS["int"]), u * s @ v
    assert (found - expected).norm() < 0.005 * expected.norm()
