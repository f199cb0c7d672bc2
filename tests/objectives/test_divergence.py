"""The divergence from stored top tokens, against its formula through autograd in transformers."""

import numpy as np
import pytest
import torch
from support.gradients import assert_same_gradients, gradients, sample
from support.published import publish

from shoestring.data.sampling.batches import Batch
from shoestring.objectives.divergence import TopKDivergence


def log_probs(model, each):
    return model(torch.from_numpy(each.ids_S)[None]).logits[0][each.targets_S >= 0].double().log_softmax(1)


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_loss_and_gradients_equal_the_formula(tmp_path, temperature):
    model = publish(tmp_path)
    batch = []
    losses = []
    for each in (sample(9), sample(20)):
        log_q = log_probs(model, each)
        log_p, ids = (log_q.detach() / temperature).log_softmax(1).topk(8)
        p, q = log_p.exp(), log_q.gather(1, ids).exp()
        p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], dim=1) for x in (p, q))
        losses.append((p * (p / q).log()).sum(1))
        batch.append(each.with_extras(top_ids=ids.numpy().astype(np.int32), top_log_probs=log_p.float().numpy()))
    expected = torch.cat(losses).mean()
    expected.backward()
    outcome, _, found = gradients(tmp_path, Batch(batch), 2, objective=TopKDivergence())
    assert outcome.loss == pytest.approx(expected.item(), abs=1e-5)
    assert (outcome.grad_norm < 1e-4) == (temperature == 1)  # a model that agrees is left alone
    assert_same_gradients(found, model)
