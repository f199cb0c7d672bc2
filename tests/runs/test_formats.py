"""What a release has stored opens in every later one. Never regenerate a fixture: add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import learned

import shoestring
from shoestring import loop
from shoestring.runs import formats
from shoestring.runs.comparison import read_comparison

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy"))


@pytest.fixture(params=sorted(FIXTURES.glob("format-*/*/run.json")), ids=lambda path: "/".join(path.parts[-3:-1]))
def run(request, enter):
    enter(request.param.parts[-3])
    return Path(request.param.parent.name)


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
    found = shoestring.load(run / "model").evaluate("data", overlong="cut")
    assert found.loss == pytest.approx(
        shoestring.load(run).evaluate("data", overlong="cut").loss,
        rel=1e-6 * (run.name in ("lora", "factors", "latent")),
    )
    assert found.loss < shoestring.load(run, checkpoint=2).evaluate("data", overlong="cut").loss


def test_a_stored_config_repeats_its_run(run):
    precision = json.loads((run / "run.json").read_text())["precision"]  # what "auto" meant there and then
    again = shoestring.train(config=run / "config.toml", out="again", precision=precision).out
    assert learned(again) == [pytest.approx(row, rel=1e-4) for row in learned(run)]


@pytest.mark.parametrize("has_tokens", [True, False])
def test_an_older_run_whose_data_reads_otherwise_now_goes_on_and_says_so(enter, caplog, has_tokens):
    enter("format-1-1-1")
    expected = learned(Path("run"))
    Path("data/more.csv").write_text("text\nThe cat sees a table.\n")  # format 1 skipped tables
    shutil.rmtree("run/checkpoints/step-000004")
    if not has_tokens:
        shutil.rmtree("run/cache")
    found = learned(shoestring.resume("run").out)
    assert (found == [pytest.approx(row, rel=1e-4) for row in expected]) == has_tokens
    assert ("The run keeps its stored tokens" if has_tokens else "so this one reads the data") in caplog.text
    assert json.loads(Path("run/run.json").read_text())["has_older_tokens"] == has_tokens


def test_a_stored_mirror_is_fetched(enter):
    enter("format-2-2-1")
    assert learned(shoestring.train("data", out="new", mirror="mirror").out) == learned(Path("run"))
    assert shoestring.load("new").evaluate("data", overlong="cut") == shoestring.load("run").evaluate(
        "data", overlong="cut"
    )


def test_a_stored_loop_is_restored(enter):
    enter("format-2-2-1")
    model = torch.nn.Linear(2, 1)
    with loop.Checkpointer(
        "loop", model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters()))
    ) as saved:
        assert (saved.step, saved.tokens, saved.best_step) == (1, 5, 1)
    assert optimizer.state[model.weight]["exp_avg"].tolist() == [pytest.approx([0.1, 0.1])]


def test_a_run_of_format_2_keeps_the_tokens_that_a_new_run_would_not_have(enter):
    enter("misread-by-format-2")
    expected = learned(Path("misread"))
    shutil.rmtree("misread/checkpoints/step-000004")
    assert learned(shoestring.resume("misread").out) == [pytest.approx(row, rel=1e-4) for row in expected]


def test_a_stored_run_is_exported(run):
    if run.name in ("fully-ternary", "hadamard"):
        pytest.skip("transformers has no such model")
    exported = shoestring.export_model(run, format="hf", out="exported").path
    assert shoestring.load(exported).evaluate("data", overlong="cut").loss == pytest.approx(
        shoestring.load(run).evaluate("data", overlong="cut").loss, rel=0.02
    )


def test_a_stored_packed_base_is_used_as_it_is(enter):
    enter("format-3-2-1")
    (packed,) = Path("lora/cache").glob("base-*/packed.safetensors")
    made = packed.stat().st_ino
    shutil.rmtree("lora/checkpoints/step-000004")
    shoestring.resume("lora")
    assert [path.stat().st_ino for path in Path("lora/cache").glob("base-*/packed.safetensors")] == [made]
    assert json.loads(packed.with_name("index.json").read_text())["format"] == formats.PACKED_BASE


def test_a_stored_reference_is_used_as_it_is(enter):
    enter("feedback-1")
    expected = learned(Path("dpo"))
    shutil.rmtree("dpo/checkpoints/step-000004")
    assert learned(shoestring.resume("dpo").out) == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in expected]


def test_a_stored_comparison_is_read():
    comparison = read_comparison(FIXTURES / "feedback-1", 160)
    assert (comparison.answers[0].after, comparison.after["exact_match"]) == ("So.", 1)
