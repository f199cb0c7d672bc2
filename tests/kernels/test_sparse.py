import torch
from hypothesis import given
from hypothesis import strategies as st

from shoestring.kernels.products import sparse


@given(st.sampled_from([1, 32, 45, 300]), st.sampled_from([3, 16, 37]), st.sampled_from([5, 32, 70]))
def test_the_products_are_autograds_on_the_dense_matrix(kernel, tokens, outputs, inputs):
    torch.manual_seed(tokens)
    places = sparse.draw_places(outputs, inputs, count := 1 + inputs // 10, seed=0)
    x, values = torch.randn(tokens, inputs, requires_grad=True), torch.randn(outputs, count, requires_grad=True)
    expected = (x[:, places.long()] * values).sum(2)
    expected.backward(dy := torch.randn(tokens, outputs + 3)[:, 1:-2])
    y, dx = torch.ones(tokens, outputs + 2), torch.ones(tokens, inputs)
    sparse.add_product(x.detach(), places, values.detach(), y[:, 1:-1])
    dvalues = sparse.add_gradients(x.detach(), places, values.detach(), dy, dx)
    torch.testing.assert_close(y, torch.nn.functional.pad(expected.detach(), (1, 1)) + 1)
    torch.testing.assert_close((dx, dvalues), (x.grad + 1, values.grad), rtol=1e-4, atol=1e-4)
