import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from shoestring.kernels.optimizer import update
from shoestring.kernels.products import blocked, ternary
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.kernels.products.blocked import INT8, INT16

sides, depths, seeds = st.integers(1, 200), st.integers(1, 1200), st.integers(0, 2**31)


def matrix(rows, columns, by_columns, chance):
    """A slice of a wider one, so that its stride is not its width."""
    if by_columns:
        return matrix(columns, rows, False, chance).T
    return torch.randn(rows, columns + 3, generator=chance)[:, 1:-2]


def product(a, b, form=INT16):
    blocked.multiply(a, blocked.pack(form, b), out := torch.empty(len(a), b.shape[1]))
    return out


@given(sides, depths, sides, st.booleans(), st.booleans(), st.sampled_from([None, "itself", "another"]), seeds)
@example(800, 64, 70, True, False, None, 0)
@example(96, 1024, 600, False, True, "itself", 0)
@example(100, 1024, 70, False, True, "a bias", 0)
def test_the_product_is_good_to_its_rounding(kernel, rows, depth, columns, a_turned, b_turned, onto, seed):
    chance = torch.Generator().manual_seed(seed)
    a, b = matrix(rows, depth, a_turned, chance), matrix(depth, columns, b_turned, chance)
    a.mul_(torch.logspace(-9, 9, rows)[:, None])
    whole, other = (torch.randn(rows, columns + 2, generator=chance) for _ in range(2))
    before, out = whole.clone(), whole[:, 1:-1]
    added = {None: None, "itself": out, "another": other[:, 1:-1], "a bias": other[0, 2:].expand(rows, -1)}[onto]
    expected = a.double() @ b.double() + (0 if added is None else added.double())
    blocked.multiply(a, blocked.pack(INT16, b), out, added)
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


@pytest.mark.parametrize("turned", [False, True])
def test_outliers_at_any_two_places_do_not_overflow(kernel, turned):
    """A kernel may add values of both sides before it multiplies."""
    a = torch.cat([torch.eye(96), -torch.eye(96)]) + 0.01
    a = a.T.contiguous().T if turned else a
    torch.testing.assert_close(product(a, a.T), a @ a.T, rtol=0, atol=2e-4)


def test_small_probabilities_survive_beside_a_target(kernel):
    """The gradient of the logits: with one scale a row and 12 bits, all of these would round to zero."""
    dy = torch.full((1, 8192), 1 / 8192).index_fill_(1, torch.tensor(5), -1.0)
    others = torch.ones(8192, 1).index_fill_(0, torch.tensor(5), 0.0)
    assert float(product(dy, others)) == pytest.approx(1, rel=0.01)


def on_the_grid(lines, depth, top, chance):
    """Whole numbers times a power of two for each run of 128, with `top` among them: 8 bits hold these exactly."""
    values = torch.randint(-12, 13, (lines, depth), generator=chance).float()
    values[:, ::128] = top * (2 * torch.randint(2, (lines, 1), generator=chance) - 1)
    powers = 2.0 ** torch.randint(-3, 3, (lines, -(-depth // 128)), generator=chance)
    return values * powers.repeat_interleave(128, dim=1)[:, :depth]


@given(sides, depths, sides, st.booleans(), st.booleans(), st.sampled_from([None, "itself", "another"]), seeds)
@example(800, 64, 70, True, False, None, 0)
@example(500, 1100, 600, False, True, "itself", 0)
def test_bytes_lose_nothing_but_their_rounding(kernel, rows, depth, columns, a_turned, b_turned, onto, seed):
    chance = torch.Generator().manual_seed(seed)
    a = matrix(rows, depth, a_turned, chance).copy_(on_the_grid(rows, depth, 127, chance))
    b = matrix(depth, columns, b_turned, chance).copy_(on_the_grid(columns, depth, 63, chance).T)
    whole, other = (100 * torch.randn(rows, columns + 2, generator=chance) for _ in range(2))
    before, out = whole.clone(), whole[:, 1:-1]
    added = {None: None, "itself": out, "another": other[:, 1:-1]}[onto]
    expected = a.double() @ b.double() + (0 if added is None else added.double())
    blocked.multiply(a, blocked.pack(INT8, b), out, added)
    assert ((out - expected).abs() <= 1e-6 * (a.abs() @ b.abs() + expected.abs())).all()
    assert torch.equal(whole[:, [0, -1]], before[:, [0, -1]])


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_bytes_are_good_to_two_percent_and_unbiased(kernel, turned, size):
    chance = torch.Generator().manual_seed(0)
    a, b = matrix(200, 700, turned, chance).mul_(size), matrix(700, 150, not turned, chance)
    found, expected = product(a, b, INT8).double(), a.double() @ b.double()
    assert (found - expected).norm() < 0.022 * expected.norm()
    assert float((found * expected).sum() / expected.square().sum()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("turned", [False, True])
def test_no_sum_of_bytes_overflows(kernel, turned):
    """Rows that equal the columns reach the bound, whichever of a run's values they are spread over."""
    at = torch.arange(128)
    places = [at < n for n in range(129)] + [(at % 64 >= 32) & (at < n) for n in range(33, 129)] + [at % 16 == 0]
    a = torch.cat([torch.stack(places).float(), -torch.stack(places).float()])
    a = a.T.contiguous().T if turned else a
    torch.testing.assert_close(product(a, a.T, INT8), a @ a.T, rtol=0.05, atol=0)


@given(st.integers(1, 700), sides, seeds)
def test_repacked_rows_equal_their_floats_packed(kernel, depth, columns, seed):
    chance = torch.Generator().manual_seed(seed)
    values, scales = ternary.quantize(torch.randn(depth, columns, generator=chance), floor=1e-5)
    a, out = torch.randn(7, depth, generator=chance), torch.empty(7, columns)
    blocked.multiply(a, blocked.repack(values[:, :columns], scales), out)
    torch.testing.assert_close(out, product(a, values[:, :columns] * scales[:, None], INT8))


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("form", [INT16, INT8], ids=lambda form: form.name)
def test_a_non_finite_value_spoils_its_row_or_column_alone(kernel, poison, turned, form):
    a, b = (torch.ones(40, 40).T if turned else torch.ones(40, 40) for _ in range(2))
    a[1, 7] = b[3, 2] = poison
    spoiled = torch.zeros(40, 40, dtype=torch.bool)
    spoiled[1] = spoiled[:, 2] = True
    assert torch.equal(~product(a, b, form).isfinite(), spoiled)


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
