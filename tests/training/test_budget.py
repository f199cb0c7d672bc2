"""Whole commands, weighed from outside."""

import json
import os
import re
import sys

import pyarrow.parquet
import pytest
from support import assert_same_run, flags, metrics, prose
from support.weigh import shoestring

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="weighs with getrusage")


def least_budget(*arguments):
    refusal = shoestring(*arguments, "--memory", "20MB", check=False)
    assert refusal.code == 2
    return int(re.search(r"Give --memory (\d+)MB", refusal.stderr)[1]) * 10**6


@pytest.mark.slow
def test_the_least_budget_named_holds_for_a_whole_life(text_file, tmp_path):
    run = tmp_path / "run"
    train = ["train", text_file, *flags({"model": "30m", "batch": 2, "seq": 64, "steps": 2, "out": run})]
    budget = least_budget(*train)
    assert not run.exists()
    first = shoestring(*train, "--memory", budget, "--stop-at", 1, check=False)
    assert first.code == 75
    assert first.peak_bytes <= budget
    assert shoestring("resume", run).peak_bytes <= budget
    assert json.loads((run / "run.json").read_text())["plan"]["scratch_bytes"] > 300e6
    budget = least_budget("generate", run)
    greedy = ["generate", run, "--prompt", "The", "--temperature", 0, "--max-tokens", 3]
    streamed, resident = shoestring(*greedy, "--memory", budget), shoestring(*greedy)
    assert streamed.peak_bytes <= budget < resident.peak_bytes
    assert streamed.stdout == resident.stdout
    assert shoestring("eval", run, text_file, "--eval-tokens", 128, "--memory", budget).peak_bytes <= budget
    export = ["export", run, "--format", "gguf", "--quant", "q8_0", "--out", tmp_path / "a.gguf"]
    budget = least_budget(*export)
    assert shoestring(*export, "--memory", budget).peak_bytes <= budget


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        ({"model": "30m", "layers": 4, "batch": 4, "seq": 128, "optimizer": "adamw"}, 480 * 10**6),
        ({"model": "1m", "layers": 2, "batch": 2, "seq": 2048, "optimizer": "muon"}, 10**9),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_planned_peak_is_within_a_tenth_of_the_real_one(text_file, tmp_path, settings, budget):
    arguments = [text_file, "--ternary", *flags(settings | {"steps": 3, "memory": budget, "out": tmp_path / "run"})]
    planned = json.loads(shoestring("plan", *arguments, "--json").stdout)["peak_bytes"]
    real = shoestring("train", *arguments).peak_bytes
    assert real <= budget
    assert planned == pytest.approx(real, rel=0.1)


@pytest.mark.slow
def test_135m_trains_in_800_mb_to_the_bits_of_a_run_without_a_budget(tmp_path):
    train = ["train", *flags({"model": "135m", "batch": 4, "micro_batch": 1, "seq": 256, "steps": 3})]
    assert shoestring(*train, "--out", tmp_path / "a", "--memory", "800MB").peak_bytes <= 800e6
    assert shoestring(*train, "--out", tmp_path / "b").peak_bytes > 2e9
    assert metrics(tmp_path / "a")[2]["loss"] < metrics(tmp_path / "a")[0]["loss"]
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_a_parquet_row_group_is_streamed(tmp_path):
    peaks = []
    for rows in (100, 3000):
        texts = [os.urandom(50_000).hex() for _ in range(rows)]
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet", write_batch_size=8)
        assert pyarrow.parquet.read_metadata(tmp_path / "a.parquet").num_row_groups == 1
        result = shoestring("data", tmp_path / "a.parquet", "--json")
        assert json.loads(result.stdout)["records"] == rows
        peaks.append(result.peak_bytes)
    assert peaks[1] < peaks[0] + 60e6  # of 300 MB


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["a long answer", "an unused key", "a long cell", "a long Parquet cell"])
def test_a_huge_record_is_refused_by_name_within_the_budget(tmp_path, kind):
    row = {"question": "Why?", "answer": "so " * 2_600_000}
    path = tmp_path / {"a long cell": "a.csv", "a long Parquet cell": "a.parquet"}.get(kind, "a.jsonl")
    if kind == "a long Parquet cell":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif kind == "a long cell":
        path.write_text(f"question,answer\nWhy?,{row['answer']}\n")
    else:
        path.write_text(json.dumps(row if kind == "a long answer" else row | {"answer": "So.", "v": [0.5] * 1_500_000}))
    train = ["train", path, "--model", "1m", "--steps", 1, "--eval-every", 0, "--out", tmp_path / "run"]
    budget = least_budget(*train) + 20 * 10**6
    result = shoestring(*train, "--memory", budget, check=False)
    assert result.peak_bytes <= budget
    assert result.code == 2
    assert re.search(rf"{path.name}, (line|row) \d: the record needs about", result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, 600 * 10**6])
def test_lora_on_a_packed_base_stays_within_its_plan(tmp_path, budget):
    rows = [{"question": prose(100 + 37 * seed % 500, seed), "answer": prose(200, seed)} for seed in range(40)]
    (data := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": 16, "steps": 4, "out": tmp_path / "run"}
    arguments = [data, *flags(settings | ({"memory": budget} if budget else {}))]
    planned = json.loads(shoestring("plan", *arguments, "--json").stdout)["peak_bytes"]
    shoestring("train", *arguments, "--stop-at", 1, check=False)
    result = shoestring("train", *arguments)  # with the micro-batch that was planned for short examples
    assert 0.7 * planned < result.peak_bytes <= (budget or 1.05 * planned)
    assert "more than was planned" not in result.stderr
