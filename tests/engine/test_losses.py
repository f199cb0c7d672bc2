"""The terms of a loss add up, and an objective may see the whole batch. transformers is the reference."""

import numpy as np
import pytest
import torch
from support.gradients import assert_same_gradients, gradients, sample
from support.published import publish
from torch.nn import functional

from shoestring.data.sampling.batches import IGNORED, Batch
from shoestring.objectives.cross_entropy import CrossEntropy
from shoestring.objectives.objective import LossTerm


def mean_loss(model, batch):
    logits = torch.cat([model(torch.from_numpy(each.ids_S)[None]).logits[0] for each in batch])
    targets = torch.from_numpy(np.concatenate([each.targets_S for each in batch]))
    return functional.cross_entropy(logits, targets, ignore_index=IGNORED)


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_each_source_has_its_own_weight_and_count(tmp_path, micro_batch):
    model = publish(tmp_path)
    batch = Batch([sample(20), sample(6, "other"), sample(9), sample(7, "other")])
    own, other = (mean_loss(model, batch.of_source(source)) for source in ("data", "other"))
    (own + 0.3 * other).backward()
    other_losses = {"other": LossTerm(CrossEntropy(), 0.3)}
    outcome, measures, found = gradients(tmp_path, batch, micro_batch, other_losses=other_losses)
    assert (outcome.loss, measures["other_loss"]) == pytest.approx((own.item(), other.item()), rel=1e-5)
    assert_same_gradients(found, model)


class SquaredMeanLoss(CrossEntropy):
    """Half the square of the whole batch's mean loss, whose gradient is the usual one times that mean."""

    needs_whole_batch = True

    def outputs(self, head, micro_batch):
        return -micro_batch.sequence_log_probs(head).float()[:, None].expand(-1, head.outputs)

    def observe(self, batch, outputs_ND):
        self.mean = float(outputs_ND[:, 0].sum()) / len(batch.targets)

    def loss_and_grad(self, head, micro_batch, scale):
        return super().loss_and_grad(head, micro_batch, scale * self.mean)


def test_an_objective_sees_the_whole_batch_before_any_gradient(tmp_path):
    model = publish(tmp_path)
    batch = Batch([sample(20), sample(22), sample(9)])
    (mean_loss(model, batch) ** 2 / 2).backward()
    assert_same_gradients(gradients(tmp_path, batch, 1, objective=SquaredMeanLoss())[2], model)
