"""What `plan` counts beside the steps, against what a run then does."""

import time
from unittest import mock

import pytest
from support.published import publish, write_faq

import shoestring
from shoestring.settings.schema import Settings
from shoestring.training.estimate import forecast, other_work
from shoestring.training.estimate.dry_run import plan_training
from shoestring.training.policy import RunPolicy


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """On a machine whose speed never varies."""
    publish(tmp_path / "base")
    monkeypatch.setattr(other_work, "writing_rate", lambda *_: 1e9)
    monkeypatch.setattr(forecast, "measure_step", lambda *_: 1.0)
    data = [write_faq(tmp_path / "a.csv")]
    return {"data": data, "model": tmp_path / "base", "lora": 4, "batch": 4, "steps": 7, "compare": True}


def planned(settings, **changes):
    return plan_training(Settings.parse(settings | changes), time.monotonic())


def test_each_kind_of_work_is_counted_only_if_it_is_done(settings):
    usual = planned(settings)
    assert min(usual.other_work) > 0
    assert usual.whole_seconds == pytest.approx(7 + sum(usual.other_work))
    assert 0 < planned(settings, augment=0).other_work.writing < usual.other_work.writing
    bare = planned(settings, augment=0, replay=0, eval_every=0, compare=False).other_work
    assert (bare.writing, bare.validating, bare.comparing) == (0, 0, 0)
    assert 0 < bare.saving < usual.other_work.saving


def test_it_counts_as_many_validations_as_the_run_makes(settings, tmp_path):
    settings |= {"augment": 0, "replay": 0, "compare": False, "eval_tokens": 20}
    with mock.patch.object(RunPolicy, "validate", autospec=True, side_effect=RunPolicy.validate) as validate:
        others = {name: value for name, value in settings.items() if name != "data"}
        shoestring.train(*settings["data"], **others, eval_every=3, out=tmp_path / "run")
    often, at_the_ends = (planned(settings, eval_every=every).other_work.validating for every in (3, 7))
    assert often / at_the_ends == pytest.approx(validate.call_count / 2)
