import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from shoestring.kernels.mixers.attention import Heads, attention, attention_backward, rotation_table
from shoestring.models.native.rope import Rope


def plain_attention(qkv, positions, heads):
    """In float64, with the rotation as a complex product."""
    q, k, v = qkv.view(*positions.shape, -1, heads.size).split([heads.queries, heads.kv, heads.kv], dim=2)
    half = heads.size // 2
    turn = torch.exp(1j * positions[..., None, None] * 1e4 ** -(torch.arange(half).double() / half))
    q, k = (torch.view_as_real(torch.complex(x[..., :half], x[..., half:]) * turn).flatten(-2) for x in (q, k))
    k, v = (x.repeat_interleave(heads.queries // heads.kv, dim=2) for x in (k, v))
    document = (positions == 0).cumsum(1)
    sees = (document[:, :, None] == document[:, None, :]).tril(0 if heads.causal else len(qkv))[:, None]
    scores = (torch.einsum("bqhe,bkhe->bhqk", q, k) / heads.size**0.5).masked_fill(~sees, -torch.inf)
    return torch.einsum("bhqk,bkhe->bqhe", scores.softmax(-1), v).reshape(len(qkv), -1)


@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (4, 4), (4, 2), (3, 1)]),
    st.sampled_from([2, 6, 16, 40, 64, 80]),
    st.booleans(),
)
@example([256], (2, 2), 64, True)
@example([130, 7], (2, 2), 64, False)
def test_attention_and_its_gradient_stay_inside_each_document(kernel, documents, counts, size, causal):
    heads, chance = Heads(*counts, size, causal), torch.Generator().manual_seed(size)
    positions = torch.stack([torch.cat([torch.arange(n) for n in order]) for order in (documents, documents[::-1])])
    qkv = torch.randn(positions.numel(), (heads.queries + 2 * heads.kv) * size, generator=chance)
    dy = torch.randn(len(qkv), heads.queries * size, generator=chance)
    leaf, rotation = qkv.double().requires_grad_(), rotation_table(max(documents), Rope().frequencies(size))
    expected = plain_attention(leaf, positions, heads)
    gradient = torch.autograd.grad(expected, leaf, dy.double())[0]
    torch.testing.assert_close(
        attention(qkv, positions.flatten(), rotation, heads), expected.float(), rtol=0, atol=5e-5
    )
    torch.testing.assert_close(
        attention_backward(qkv, positions.flatten(), rotation, heads, dy), gradient.float(), rtol=0, atol=1e-4
    )


def test_a_narrow_table_turns_only_a_heads_first_values(kernel):
    """As a whole table does whose other angles are zero, once the values are moved to their places in that."""
    qkv, dy = torch.randn(2, 20, 3, 24, generator=torch.Generator().manual_seed(0))
    heads, positions, frequencies = Heads(1, 1, 24), torch.arange(20), Rope().frequencies(10)
    moved = torch.tensor([*range(5), *range(10, 17), *range(5, 10), *range(17, 24)])
    narrow = qkv.flatten(1), positions, rotation_table(20, frequencies), heads
    whole = qkv[..., moved].flatten(1), positions, rotation_table(20, torch.cat([frequencies, torch.zeros(7)])), heads
    torch.testing.assert_close(attention(*narrow)[:, moved], attention(*whole))
    found = attention_backward(*narrow, dy[:, 0].contiguous()).view(20, 3, 24)[..., moved]
    torch.testing.assert_close(found.flatten(1), attention_backward(*whole, dy[:, 0, moved]))


@pytest.mark.parametrize("positions", [[1, 2, 3], [0, 2, 0], [0, 1, 2]])
def test_positions_that_would_reach_outside_memory_are_refused(positions):
    with pytest.raises(ValueError, match="positions"):
        attention(torch.zeros(3, 12), torch.tensor(positions), rotation_table(2, torch.ones(2)), Heads(1, 1, 4))
