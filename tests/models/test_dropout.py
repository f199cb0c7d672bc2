"""Dropout, in our own families and in transformers' code."""

from unittest import mock

import pytest
import torch
from support import learned, slowly
from support.published import publish, write_faq
from support.tiny_models import our_engine, random_batch, tiny_model

import shoestring
from shoestring.planning.cost_model import Choice, CostModel

KINDS = [
    ("gpt2", "causal"),
    ("distilbert", "masked"),
    *slowly(("bert", "masked"), ("opt", "causal"), ("mpnet", "masked")),
]


def gradients(engine, batch, step):
    loss = engine.gradients(batch, step).loss
    return loss, torch.cat([engine.store.read(w.gradient, w.spec.rows).flatten() for w in engine.model.trained])


@pytest.mark.parametrize(("model_type", "objective"), KINDS)
def test_it_depends_on_the_step_and_not_on_the_plan(tmp_path, model_type, objective):
    tiny_model(model_type, objective).save_pretrained(tmp_path)
    engine, batch = our_engine(tmp_path, applies_dropout=True), random_batch(objective)
    loss, first = gradients(engine, batch, 1)
    assert gradients(engine, batch, 2)[0] != loss != pytest.approx(engine.loss(batch) / len(batch.targets), abs=1e-4)
    cost_model = CostModel(engine.job, 1)
    engine.follow(cost_model.plan(Choice(0, 2**40, 0), cost_model.count(0), baseline_rss=0))
    torch.testing.assert_close(gradients(engine, batch, 1)[1], first, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(("model_type", "objective"), [("gpt2", "causal"), ("bert", "masked")])
def test_our_families_drop_where_transformers_does(tmp_path, model_type, objective):
    """With a mask that keeps everything, dropout is a factor, and both sides can be compared exactly."""
    quiet = {"attn_pdrop" if model_type == "gpt2" else "attention_probs_dropout_prob": 0.0}
    model = tiny_model(model_type, objective, **quiet).train()
    model.save_pretrained(tmp_path)
    sample = random_batch(objective)[0]
    with mock.patch("torch.nn.functional.dropout", lambda x, p, *_: x / (1 - p)):
        logits = model(torch.from_numpy(sample.ids_S)[None]).logits[0]
    expected = torch.nn.functional.cross_entropy(logits, torch.from_numpy(sample.targets_S), ignore_index=-1)

    def drop(x, dropout, onto=None):
        return x / (1 - dropout.share) + (0 if onto is None else onto)

    with mock.patch("shoestring.nn.layers.drop", drop):
        found = our_engine(tmp_path, applies_dropout=True).gradients(type(random_batch(objective))([sample]), 1).loss
    assert found == pytest.approx(expected.item(), abs=1e-5)


def test_a_run_that_began_without_it_goes_on_without_it(tmp_path):
    publish(tmp_path / "base", "gpt2")
    data, settings = write_faq(tmp_path / "a.csv"), {"model": tmp_path / "base", "steps": 2, "eval_every": 0}
    plain = shoestring.train(data, out=tmp_path / "plain", dropout=False, **settings).out
    with mock.patch("shoestring.training.setup.base.Base.has_dropout", False):
        shoestring.train(data, out=tmp_path / "old", stop_at=1, **settings)
    assert learned(shoestring.train(data, out=tmp_path / "old", **settings).out) == learned(plain)
    assert learned(shoestring.train(data, out=tmp_path / "new", **settings).out) != learned(plain)
