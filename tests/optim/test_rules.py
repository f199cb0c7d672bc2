import functools

import apollo_torch
import bitsandbytes
import galore_torch
import pytest
import torch

from shoestring import optim
from shoestring.optim import low_rank

RANKED = ("GaLore", "GaLoreMini", "Apollo")


def descend(make_optimizer, start, gradients):
    weight = start.clone().requires_grad_()
    optimizer = make_optimizer([weight])
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def problem(shape):
    start, *gradients = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0))
    return start, gradients


@pytest.mark.parametrize(("shape", "decay"), [((211, 173), 0.1), ((37,), 0.0)])
def test_adamw_equals_pytorchs(kernel, shape, decay):
    start, gradients = problem(shape)
    expected = descend(
        lambda p: torch.optim.AdamW(p, lr=0.01, betas=(0.9, 0.95), weight_decay=decay),
        start,
        gradients,
    )
    torch.testing.assert_close(
        descend(lambda p: optim.AdamW(p, lr=0.01, weight_decay=decay), start, gradients), expected, rtol=0, atol=2e-6
    )


@pytest.mark.parametrize("shape", [(24, 60), (60, 24), (32, 32)])
def test_muon_equals_the_formula_on_singular_values(shape):
    start, gradients = problem(shape)
    weight, momentum = start.double(), 0
    for gradient in gradients:
        momentum = 0.95 * momentum + gradient.double()
        u, s, vt = torch.linalg.svd(gradient + 0.95 * momentum, full_matrices=False)
        s = s / s.norm()
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        weight = weight * (1 - 0.01 * 0.1) - 0.01 * 0.2 * max(shape) ** 0.5 * (u * s @ vt)
    torch.testing.assert_close(
        descend(functools.partial(optim.Muon, lr=0.01, weight_decay=0.1), start, gradients),
        weight.float(),
        rtol=0,
        atol=3e-6,
    )


def test_muon_equals_pytorchs_up_to_its_bf16_rounding():
    start, gradients = problem((24, 60))
    expected = descend(
        lambda p: torch.optim.Muon(p, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"), start, gradients
    )
    assert (
        descend(functools.partial(optim.Muon, lr=0.01, weight_decay=0.1), start, gradients) - expected
    ).norm() < 0.02 * (expected - start).norm()


def gradients_with_a_spectrum(shape, count=6):
    """Their top singular directions stand apart, so that rounding cannot reorder them."""
    chance, size = torch.Generator().manual_seed(1), min(shape)
    for _ in range(count):
        u, v = (torch.linalg.qr(torch.randn(side, size, generator=chance))[0] for side in shape)
        yield u * 0.8 ** torch.arange(size) @ v.T


def assert_same_step(found, expected, start, share):
    assert (found - expected).norm() < share * (expected - start).norm()


SHAPES = [(24, 60), (60, 24), (32, 32)]
SHARED = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}


@pytest.mark.parametrize("shape", SHAPES)
def test_galore_equals_its_authors(shape):
    start, gradients = problem(shape)[0], list(gradients_with_a_spectrum(shape))
    options = {"rank": 6, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
    expected = descend(
        lambda p: galore_torch.GaLoreAdamW([{"params": p, **options}], **SHARED, no_deprecation_warning=True),
        start,
        gradients,
    )
    assert_same_step(descend(lambda p: optim.GaLore(p, rank=6, **SHARED), start, gradients), expected, start, 1e-3)


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize("shape", [(40, 300), (300, 40)])
def test_galore_mini_equals_the_formula_through_renewals(shape, feedback):
    start, gradients = problem(shape)[0], list(gradients_with_a_spectrum(shape))
    turn = (lambda x: x.T) if shape[0] < shape[1] else (lambda x: x)
    weight, basis, mean, squares, dropped = turn(start.double()), torch.zeros(5, 40).double(), 0, 0, 0
    for step, gradient in enumerate(gradients):
        gradient = turn(gradient.double()) + 0.9 * dropped
        if step % 4 == 0:
            top = torch.linalg.svd(gradient)[2][:5]
            basis = top * torch.where((top * basis).sum(1, keepdim=True) < 0, -1, 1)
        low = gradient @ basis.T
        dropped, mean = (gradient - low @ basis) * feedback, 0.9 * mean + 0.1 * low
        blocks = [block.square().mean().expand(len(block)) for block in low.flatten().split(1024)]
        squares = 0.95 * squares + 0.05 * torch.cat(blocks).view(300, 5)
        direction = mean / (1 - 0.9 ** (step + 1)) / (squares / (1 - 0.95 ** (step + 1))).sqrt()
        weight = weight * (1 - 0.01 * 0.1) - 0.01 * 0.25 * direction @ basis
    options = SHARED | {"rank": 5, "renew_every": 4, "error_feedback": feedback, "weight_decay": 0.1}
    assert_same_step(descend(lambda p: optim.GaLoreMini(p, **options), start, gradients), turn(weight), start, 1e-3)


@pytest.mark.parametrize("mini", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_apollo_equals_its_authors_on_the_same_projections(monkeypatch, shape, mini):
    drawn, draw = {}, low_rank.random_directions
    monkeypatch.setattr(low_rank, "random_directions", lambda *key: drawn.setdefault(key, draw(*key)))
    start, gradients = problem(shape)
    gradients[1][0] *= 30  # makes the limit on growth bite
    ours = optim.ApolloMini if mini else functools.partial(optim.Apollo, rank=6)
    found, bases = descend(lambda p: ours(p, renew_every=3, **SHARED), start, gradients), iter(drawn.values())

    def theirs(_self, _weights, _rank, type, seed):
        return next(bases) if type == "right" else next(bases).T

    monkeypatch.setattr(apollo_torch.random_projector.GradientProjector, "get_orthogonal_matrix", theirs)
    options = (
        {"rank": 1, "scale": 128, "scale_type": "tensor"} if mini else {"rank": 6, "scale": 1, "scale_type": "channel"}
    )
    options |= {"proj": "random", "update_proj_gap": 3, "proj_type": "std"}
    expected = descend(
        lambda p: apollo_torch.APOLLOAdamW([{"params": p, **options}], **SHARED, no_deprecation_warning=True),
        start,
        gradients,
    )
    assert len(drawn) == 2
    assert_same_step(found, expected, start, 1e-4)
    assert draw(50, 4000, 0).var() == pytest.approx(1 / 50, rel=0.02)


def test_adam_mini_equals_the_formula(small_tiles):
    start, gradients = problem((150, 20))
    weight, mean, square = start.double(), 0, 0
    for step, gradient in enumerate(gradients, 1):
        mean, square = (
            0.9 * mean + 0.1 * gradient.double(),
            0.95 * square + 0.05 * gradient.square().mean(1, keepdim=True),
        )
        weight = weight * (1 - 0.01 * 0.1) - 0.01 * mean / (1 - 0.9**step) / (square / (1 - 0.95**step)).sqrt()
    found = descend(lambda p: optim.AdamMini(p, lr=0.01, weight_decay=0.1), start, gradients)
    torch.testing.assert_close(found, weight.float(), rtol=0, atol=3e-6)


def test_8_bit_adamw_is_as_close_to_float_as_bitsandbytes(kernel):
    chance = torch.Generator().manual_seed(0)
    sizes, start = 10 ** (torch.randn(96, 128, generator=chance) / 2), torch.zeros(96, 128)
    gradients = list((torch.randn(60, 96, 128, generator=chance) + 0.2) * sizes)
    makers = (torch.optim.AdamW, bitsandbytes.optim.AdamW8bit, functools.partial(optim.AdamW, state_bits=8))
    exact, theirs, ours = (descend(functools.partial(make, **SHARED), start, gradients) for make in makers)
    assert 0 < (ours - exact).norm() < 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize("name", optim.__all__)
def test_every_rule_in_8_bits_follows_its_float_self_in_less_memory(kernel, small_tiles, name):
    (start, gradients), made = problem((4200, 8) if name == "ApolloMini" else (200, 130)), []

    def make(bits, parameters):
        made.append(
            getattr(optim, name)(parameters, state_bits=bits, **SHARED, **{"rank": 30} if name in RANKED else {})
        )
        return made[-1]

    exact, found = (descend(functools.partial(make, bits), start, gradients) for bits in (32, 8))
    assert_same_step(found, exact, start, 0.03)
    assert made[1].state_bytes() < 0.7 * made[0].state_bytes()


def test_a_thousand_small_updates_move_a_bf16_weight(kernel):
    weight = torch.ones(4096, dtype=torch.bfloat16, requires_grad=True)
    optimizer, weight.grad = optim.AdamW([weight], lr=1e-4, weight_decay=0), torch.ones_like(weight)
    for _ in range(1000):
        optimizer.step()
    assert (1 - weight.float().mean()).item() == pytest.approx(0.1, abs=0.001)
    assert weight.float().std() < 0.03
