import pytest
import torch

from shoestring.kernels.mixers.attention import Heads, attention, rotation_table
from shoestring.kernels.mixers.cached_attention import cached_attention


@pytest.mark.parametrize("heads", [Heads(4, 2, 6), Heads(3, 3, 144)], ids=str)
def test_two_sequences_with_a_shared_start_get_the_attention_of_each_alone(kernel, heads):
    torch.manual_seed(0)
    shared, length, rotation = 5, 23, rotation_table(23, torch.rand(heads.size // 2))
    qkv = torch.randn(2, length, (heads.queries + 2 * heads.kv) * heads.size)
    qkv[1, :shared] = qkv[0, :shared]
    expected = torch.stack([attention(each, torch.arange(length), rotation, heads) for each in qkv])
    cache = torch.full((2, heads.kv, 2 * length - shared, heads.size), torch.nan)
    for slots, positions in (
        ([0] * shared, range(shared)),
        ([1] * 9 + [0] * 17, [*range(5, 14), *range(5, 22)]),
        ([0] + [1] * 9, [22, *range(14, 23)]),
    ):
        slots, positions = torch.tensor(slots), torch.tensor(positions)
        offsets = slots * (length - shared)
        found = cached_attention(qkv[slots, positions], positions, offsets, rotation, heads, shared, cache)
        torch.testing.assert_close(found, expected[slots, positions], rtol=1e-4, atol=1e-5)
