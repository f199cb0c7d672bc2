"""A reply that is held to a list of choices, against a model whose logits are known."""

import torch

from shoestring.inference.choosing import Choices

STOP = 0
CHOICES = [[1, 2], [1, 3], [1, 3, 4], [5]]
BIAS = torch.tensor([3.0, 0, 9, 0, 0, 7, 50])  # it likes token 6 best, which no choice has


def reply(request):
    """The prompt is the choice that is meant, and each of its tokens gains a little."""
    ids = []
    while len(ids) < request.sampling.max_tokens:
        meant = [*request.prompt, STOP, STOP, STOP][len(ids)]
        if (token := request.pick(ids, BIAS + torch.eye(len(BIAS))[meant])) == STOP:
            return ids
        ids.append(token)
    return None


def test_a_biased_model_gives_one_choice_for_everything_until_it_is_calibrated():
    choices = Choices(CHOICES, STOP)
    assert [reply(choices.request(meant)) for meant in CHOICES] == [[5]] * 4
    choices.calibrate(CHOICES, lambda requests: map(reply, requests))
    assert [reply(choices.request(meant)) for meant in CHOICES] == CHOICES
