"""Muon's momentum is lower for a new run with a small batch, and stays as it was for any other."""

import tomllib

import pytest
from support import TINY, assert_same_run

import shoestring
from shoestring.training.config import resolve

SETTINGS = TINY | {"optimizer": "muon", "steps": 3}


@pytest.mark.parametrize(
    ("settings", "momentum"),
    [({}, 0.85), ({"momentum": 0.5}, 0.5), ({"batch": 65}, None), ({"optimizer": "adamw"}, None)],
)
def test_the_config_names_it(text_file, tmp_path, settings, momentum):
    shoestring.train(text_file, out=tmp_path, **SETTINGS | settings)
    assert tomllib.loads((tmp_path / "config.toml").read_text()).get("momentum") == momentum


def test_a_runs_config_without_it_keeps_each_rules_own(text_file, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(resolve, "_SMALL_BATCH_TOKENS", 0)
        earlier = shoestring.train(text_file, out=tmp_path / "earlier", **SETTINGS).out
    assert_same_run(shoestring.train(config=earlier / "config.toml", out=tmp_path / "again").out, earlier)
