from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoestring.data.sampling.batches import IGNORED, PackedBatch, Sample
from shoestring.objectives.grpo import weighted_by_token
from shoestring.objectives.sequences import token_weights


def answered(ids):
    (sample := Sample.of(np.array([7, 8, 9, *ids]))).targets_S[:2] = IGNORED
    return sample


def weight_of_each_prefix(samples, weights):
    totals = Counter()
    for sample, weights_S in zip(samples, weights, strict=True):
        for at in np.flatnonzero(sample.targets_S != IGNORED):
            totals[*sample.ids_S[: at + 1], sample.targets_S[at]] += weights_S[at]
    return {prefix: total for prefix, total in totals.items() if abs(total) > 1e-9}


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=2, max_size=8), st.integers(0, 99))
def test_each_token_keeps_the_sum_of_its_advantages_and_is_a_target_once(answers, seed):
    samples, rewards = list(map(answered, answers)), np.random.default_rng(seed).random(len(answers))
    advantages = (rewards - rewards.mean()).tolist()
    expected = weight_of_each_prefix(samples, [np.full(9, advantage) for advantage in advantages])
    found = weighted_by_token(samples, advantages)
    assert weight_of_each_prefix(found, [sample.extras["token_weights"] for sample in found]) == pytest.approx(expected)
    assert sum(int((sample.targets_S != IGNORED).sum()) for sample in found) == len(expected)


def test_a_micro_batch_holds_what_answers_have_in_common_once():
    samples = [answered([1, 2, 3, 4, last]) for last in (5, 6, 5)]
    packed = PackedBatch.of(weighted_by_token(samples, [-0.5, 1.0, -0.5]), share_prefixes=True)
    assert packed.ids_T.tolist() == [7, 8, 9, 1, 2, 3, 4, 4]
    assert token_weights(packed).tolist() == [0, 0, 0, 0, 0, 0, -1, 1]
