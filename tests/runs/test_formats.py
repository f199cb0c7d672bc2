"""What a release has stored opens in every later one. Never regenerate a fixture: add one for a new format."""

import shutil
from pathlib import Path

import pytest
from support import learned

import shoestring
from shoestring.runs import formats

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format-*")))
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "copy"))
    return Path("run")


def test_the_present_formats_have_a_fixture():
    assert (FIXTURES / f"format-{formats.RUN}-{formats.CHECKPOINT}-{formats.TOKENS}").is_dir()


@pytest.mark.parametrize("cached", [True, False])
def test_a_stored_run_resumes_to_what_it_logged_then(run, cached):
    expected = learned(run)
    shutil.rmtree(run / "checkpoints/step-000004")
    if cached:
        shutil.rmtree("data")
    else:
        shutil.rmtree(run / "cache")
    assert shoestring.resume(run).step == 4
    assert learned(run) == [pytest.approx(row, rel=1e-4) for row in expected]


def test_a_stored_model_equals_its_checkpoint(run):
    found = shoestring.load(run / "model").evaluate("data")
    assert found == shoestring.load(run).evaluate("data")
    assert found.loss < shoestring.load(run, checkpoint=2).evaluate("data").loss


def test_a_stored_config_repeats_its_run(run):
    again = shoestring.train(config=run / "config.toml", out="again").out
    assert learned(again) == [pytest.approx(row, rel=1e-4) for row in learned(run)]
