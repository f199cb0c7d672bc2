import pytest
import torch

from shoestring.optim.rules import AdamW, Muon, Update


def descend(rule, start, gradients, clip=1.0):
    weight, state = start.clone(), [torch.zeros_like(start) for _ in rule.slots]
    for count, gradient in enumerate(gradients, 1):
        rule.apply(weight, gradient.clone(), state, Update(count, lr=0.01, decay=0.1, clip=clip))
    return weight


def descend_with_torch(make_optimizer, start, gradients):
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
def test_adamw_equals_pytorchs_and_decays_only_matrices(kernel, shape, decay):
    start, gradients = problem(shape)
    expected = descend_with_torch(
        lambda p: torch.optim.AdamW(p, lr=0.01, betas=(0.9, 0.95), weight_decay=decay),
        start,
        [g / 2 for g in gradients],
    )
    torch.testing.assert_close(descend(AdamW(), start, gradients, clip=0.5), expected, rtol=0, atol=2e-6)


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
    torch.testing.assert_close(descend(Muon(), start, gradients), weight.float(), rtol=0, atol=3e-6)


def test_muon_equals_pytorchs_up_to_its_bf16_rounding():
    start, gradients = problem((24, 60))
    expected = descend_with_torch(
        lambda p: torch.optim.Muon(p, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"), start, gradients
    )
    assert (descend(Muon(), start, gradients) - expected).norm() < 0.02 * (expected - start).norm()
