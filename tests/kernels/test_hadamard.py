import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from shoestring.kernels.products import hadamard, ternary

WIDTHS = st.builds(lambda odd, power: odd << power, st.sampled_from([1, 3, 5, 11]), st.integers(0, 8))


def explicit(inputs):
    """Sylvester's construction, in equal blocks along the diagonal."""
    matrix = torch.ones(1, 1).double()
    while inputs % (2 * len(matrix)) == 0:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double() / 2**0.5, matrix)
    return torch.block_diag(*[matrix] * (inputs // len(matrix)))


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@given(st.integers(1, 20), WIDTHS)
@example(40, 2048)
def test_the_transform_equals_the_explicit_matrix(kernel, tokens, inputs):
    x = normal(tokens, inputs)
    torch.testing.assert_close(
        hadamard.transform(x.clone()), (x.double() @ explicit(inputs)).float(), rtol=0, atol=1e-5
    )


@given(st.integers(1, 20), WIDTHS, st.booleans(), st.sampled_from([4, 8]))
def test_rounding_after_it_follows_the_formula(kernel, tokens, inputs, turned, bits):
    x = normal(tokens, inputs) ** 3
    found, y = hadamard.rounded(x, turned=turned, bits=bits, floor=1e-5), x.double()
    y = y @ explicit(inputs) if turned else y
    size = y.abs().amax(1) if bits == 8 else y.abs().mean(1)
    steps = size.clamp(min=1e-5) / (127 if bits == 8 else 7**0.5)
    exact = (y / steps[:, None]).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    assert found.scales_T.tolist() == pytest.approx(steps.tolist(), rel=1e-4)
    assert (found.values_TK[:, :inputs] - exact).abs().max() <= 0.501
    assert not found.values_TK[:, inputs:].any()


@given(st.integers(1, 110), st.integers(1, 70), st.sampled_from([7, 48, 96, 384, 512]))
def test_a_product_with_group_scales_equals_the_rounded_weights(kernel, tokens, outputs, inputs):
    w, onto = normal(outputs, inputs) * torch.linspace(1, 9, inputs), normal(tokens, outputs)
    codes, rounded = torch.empty(outputs, inputs, dtype=torch.int8), torch.empty(outputs, inputs)
    scales = ternary.ternarize_groups(w, 1e-5, codes_NK=codes, rounded_NK=rounded)
    groups = w.view(outputs, -1, {96: 32, 384: 128, 512: 256}.get(inputs, inputs))
    torch.testing.assert_close(scales, groups.abs().mean(2))
    assert ((groups / scales[:, :, None]).clamp(-1, 1) - (codes - 1).view_as(groups)).abs().max() <= 0.5001
    assert torch.equal(rounded, ((codes - 1).view_as(groups) * scales[:, :, None]).view_as(w))
    x = ternary.quantize(normal(tokens, inputs), floor=1e-5)
    expected = (x.values_TK[:, :inputs] * x.scales_T[:, None]).double() @ rounded.double().T + onto
    found = ternary.product(x, ternary.pack(codes, groups=groups.shape[1]), scales, onto)
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-3)
