"""The compressors, the layers and the optimizers in a user's own loop on two processes."""

import pytest
from support import ranks
from support.launching import exit_codes, start_all


def in_two(function):
    return exit_codes(start_all(ranks.joined, [(function.__name__,)] * 2))


@pytest.mark.slow
def test_compressors_send_what_they_say_and_lose_nothing_in_the_end():
    assert in_two(ranks.compressors) == [0, 0]


@pytest.mark.slow
def test_the_hooks_train_a_ddp_model_and_resume_exactly():
    assert in_two(ranks.hooks) == [0, 0]


def test_optimizers_and_layers_work_under_ddp_and_some_under_fsdp2():
    assert in_two(ranks.optimizers) == [0, 0]
