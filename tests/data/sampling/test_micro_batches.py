import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shoestring.data.sampling.batches import Batch, Sample


def cuts(lengths):
    """The sizes of the parts, for every way to cut a sequence."""
    for count in range(len(lengths)):
        for places in itertools.combinations(range(1, len(lengths)), count):
            yield [sum(lengths[start:stop]) for start, stop in itertools.pairwise([0, *places, len(lengths)])]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(20, 70))
def test_micro_batches_are_the_fewest_that_fit_and_their_longest_is_as_short_as_can_be(lengths, most_tokens):
    batch = Batch(Sample.of(np.arange(length + 1)) for length in lengths)
    parts = list(batch.packed(most_tokens))
    assert [id(sample) for part in parts for sample in part.samples] == [*map(id, batch)]
    best = min((len(sizes), max(sizes)) for sizes in cuts(lengths) if max(sizes) <= most_tokens)
    assert (len(parts), max(len(part.ids_T) for part in parts)) == best
