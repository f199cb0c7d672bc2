import pytest
import torch

from shoestring.kernels.mixers import cached_attention as paged
from shoestring.kernels.mixers.attention import Heads, attention, rotation_table
from shoestring.kernels.mixers.cached_attention import PAGE, Places, cached_attention

HEADS = [Heads(4, 2, 6), Heads(3, 3, 144), Heads(7, 1, 40, window=19)]
LENGTH = 70
TABLE = torch.tensor([[4, 0, 6, 2, 7], [4, 0, 1, 5, 3]], dtype=torch.int32)  # the first two pages are shared
PASSES = [
    [(0, range(37)), (1, range(32, 41))],
    [(1, range(41, 42)), (0, range(37, 69))],
    [(0, range(69, 70)), (1, range(42, 70))],
]


def two_sequences(heads):
    torch.manual_seed(0)
    qkv = torch.randn(2, LENGTH, (heads.queries + 2 * heads.kv) * heads.size)
    qkv[1, : 2 * PAGE] = qkv[0, : 2 * PAGE]
    cache = torch.full((8, heads.kv, 2, PAGE * heads.size), torch.nan)
    return qkv, rotation_table(LENGTH, torch.rand(heads.size // 2)), cache


def places_of(parts):
    slots, positions = zip(*((slot, position) for slot, own in parts for position in own), strict=True)
    return Places(torch.tensor(positions), torch.tensor(slots), TABLE)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_two_sequences_with_a_shared_start_get_the_attention_of_each_alone(kernel, heads):
    qkv, rotation, cache = two_sequences(heads)
    expected = torch.stack([attention(each, torch.arange(LENGTH), rotation, heads) for each in qkv])
    for places in map(places_of, PASSES):
        index = places.slots_T, places.positions_T
        found = cached_attention(qkv[index], places, rotation, heads, cache)
        torch.testing.assert_close(found, expected[index], rtol=1e-4, atol=1e-5)
        for token in (0, len(found) // 2, len(found) - 1):
            if places.positions_T[token] % PAGE:  # a page's first token clears it
                alone = Places(places.positions_T[token, None], places.slots_T[token, None], TABLE)
                assert torch.equal(
                    cached_attention(qkv[index][token, None], alone, rotation, heads, cache)[0], found[token]
                )


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_the_way_of_a_gpu_gives_the_same(heads):
    qkv, rotation, cache = two_sequences(heads)
    expected = torch.stack([attention(each, torch.arange(LENGTH), rotation, heads) for each in qkv])
    for places in map(places_of, PASSES):
        index = places.slots_T, places.positions_T
        q = paged.store(qkv[index], places, rotation, heads, cache)
        found = paged._gathering(q[0].transpose(0, 1), places, heads, cache)
        torch.testing.assert_close(found, expected[index], rtol=1e-4, atol=1e-5)
