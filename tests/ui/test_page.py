"""The page's guards and views, through Flask's test client. test_browser.py goes through the steps."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import bs4
import pytest
from support import TINY, flags, forked, metrics, wait_for_a_step
from support.published import FAQ, write_faq

import shoestring
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import FLAGS
from shoestring.ui import advanced, jobs
from shoestring.ui.app import create_app
from shoestring.ui.playground import Playground
from shoestring.ui.workspace import UPLOAD_LIMIT, Workspace

TOKEN = "0123456789abcdef"
HOSTILE = "<script>alert(1)</script> {{ 7*7 }}"


@pytest.fixture
def workspace(tmp_path):
    (root := tmp_path / "runs").mkdir()
    return Workspace(root.resolve())


@pytest.fixture
def client(workspace):
    with contextlib.closing(Playground()) as playground:
        yield create_app(workspace, TOKEN, playground).test_client()


@pytest.fixture
def started(monkeypatch):
    """The arguments of each command that the page starts. Only the reading of data really runs."""
    commands = []
    start = jobs.Job.start

    def record(job, arguments, module=None, **options):
        return start(job, arguments, module=module, **options) if module else commands.append(arguments)

    monkeypatch.setattr(jobs.Job, "start", record)
    monkeypatch.setattr("shoestring.ui.preview.PATIENCE_S", 120)
    return commands


@pytest.fixture
def run(workspace, trained):
    """One that began on the command line."""
    return shutil.copytree(trained, workspace.root / "prose")


def soup(response):
    return bs4.BeautifulSoup(response.text, "html.parser")


def upload(client, files):
    data = {"files": [(io.BytesIO(text.encode()), name) for name, text in files.items()]}
    return client.post(f"/{TOKEN}/", data=data).location


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/runs/prose/delete", {}),
        (f"/{TOKEN[:-1]}0/runs/prose/delete", {}),
        (f"/{TOKEN}0/runs/prose/delete", {}),
        ("/é/runs/prose/delete", {}),
        (f"/{TOKEN}/runs/prose/delete", {"Host": "other.test"}),
        (f"/{TOKEN}/runs/prose/delete", {"Host": "localhost.other.test:80"}),
        (f"/{TOKEN}/runs/prose/delete", {"Origin": "http://other.test"}),
        (f"/{TOKEN}/runs/prose/delete", {"Origin": "http://localhost:81"}),
        (f"/{TOKEN}/runs/prose/delete", {"Origin": "null"}),
    ],
)
def test_a_wrong_token_host_or_origin_is_refused(client, run, path, headers):
    for response in (client.get(path, headers=headers), client.post(path, headers=headers)):
        assert (response.status_code, TOKEN in response.text) == (403, False)
    assert run.exists()


def test_deleting_asks_first_and_takes_only_a_run(client, workspace, run):
    (other := workspace.root / "thesis").mkdir()
    assert "cannot be undone" in client.get(f"/{TOKEN}/runs/prose/delete").text
    assert run.exists()
    codes = [client.post(f"/{TOKEN}/runs/{name}/delete").status_code for name in ("thesis", "..", "_page", "prose")]
    assert codes == [404, 404, 404, 303]
    assert (run.exists(), other.exists()) == (False, True)


def test_no_file_outside_the_runs_is_served(client, workspace, run, trained, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("secret")
    (run / "report.html").symlink_to(secret)
    (workspace.root / "link").symlink_to(trained)
    (export := run / "exports/gguf-step-120").mkdir(parents=True)
    (export / "prose.gguf").write_text("model")
    (export / "Modelfile").symlink_to(secret)
    response = client.get(f"/{TOKEN}/runs/prose/export/gguf/prose.gguf")
    assert (response.text, response.headers["Content-Disposition"]) == ("model", "attachment; filename=prose.gguf")
    for path in ("prose/report", "prose/export/gguf/Modelfile", "prose/export/gguf/..%2f..%2frun.json", "link/train"):
        assert client.get(f"/{TOKEN}/runs/{path}").status_code == 404
    assert client.get(f"/{TOKEN}/static/../app.py").status_code == 404


def test_an_upload_stays_in_its_folder_and_under_the_limit(client, workspace):
    upload(client, {"../../-x*.csv": "1", "/home/me/x.csv": "2", "คำถาม.csv": "3", "..": "4"})
    found = {path.relative_to(workspace.data).as_posix() for path in workspace.root.rglob("*") if path.is_file()}
    assert found == {f"x/files/{name}" for name in ("x.csv", "x-2.csv", "คำถาม.csv", "file")}
    large = {"CONTENT_LENGTH": str(UPLOAD_LIMIT + 1), "CONTENT_TYPE": "multipart/form-data; boundary=a"}
    response = client.post(f"/{TOKEN}/", environ_overrides=large)
    assert (response.status_code, "500 MB" in response.text) == (413, True)


def test_columns_are_corrected_and_each_row_that_is_left_out_is_named(client, workspace, started):
    table = f"id,Frage,Antwort\n1,Wer?,{HOSTILE}\n2,Was?,\n3,Wo?,Hier\n4,Wann?,\n"
    address = upload(client, {"fragen.csv": table})
    assert "cannot tell which column" in soup(client.get(address)).select_one(".error").text
    choices = {"task": "causal", "column-prompt": "Frage", "column-response": "Antwort"}
    page = soup(client.get(address, query_string=choices))
    assert [cell.text for cell in page.select("#rows mark")] == [HOSTILE, "Hier"]
    assert [cell.text for cell in page.select("#skipped th")] == ["fragen.csv, line 3", "fragen.csv, line 5"]

    form = choices | {"model": "other", "other": "-m", "run": "my run", "budget": "1", "lr": "fast", "dropout": "no"}
    form |= {"reward": "fragen.py:score", "val": "/elsewhere", "mirror": "/elsewhere", "out": "/elsewhere"}
    refused = soup(client.post(f"{address}/model", data=form))
    assert "--lr cannot be 'fast'" in refused.select_one("#lr-error").text
    assert [refused.select_one(f"[name={name}]")["value"] for name in ("lr", "other")] == ["fast", "-m"]
    assert not started
    client.post(f"{address}/model", data=form | {"lr": "0.01"})
    flags = "--model=-m --objective causal --columns prompt=Frage,response=Antwort --skip-bad"
    flags += " --lr 0.01 --lora 16 --no-dropout"
    data = str(workspace.data / "fragen/files/fragen.csv")
    assert started == [["train", data, *flags.split(), "--memory", "920MB", "--out", str(workspace.root / "my-run")]]


def test_the_list_has_ollamas_models_and_earlier_runs_and_plans_the_chosen_first(client, run, started, monkeypatch):
    monkeypatch.setattr("shoestring.models.gguf.ollama.names", lambda: ["qwen3:0.6b"])
    address = client.post(f"/{TOKEN}/example").location
    page = soup(client.get(f"{address}/model", query_string={"model": "qwen3:0.6b"}))
    assert [choice["value"] for choice in page.select("[name=model]")][3:] == ["qwen3:0.6b", str(run), "other"]
    assert [(command[0], *command[2:4]) for command in started] == [("plan", "--model", "qwen3:0.6b")]


def test_the_form_has_the_flags_but_none_that_runs_code_or_names_a_place():
    missing = set(FLAGS) - set(advanced.NAMES)
    assert missing >= {"reward", "val", "out", "scratch", "cache", "mirror", "notify", "from_", "track"}
    assert missing.isdisjoint({"epochs", "lora", "lr", "optimizer", "seed", "replay", "threads"})


def test_an_edit_keeps_a_pairs_other_keys_and_refuses_a_stale_row(client, workspace):
    dataset = workspace.new_dataset("handbook")
    pairs = [("Who?", "Ann."), ("When?", HOSTILE), ("Which one?", "Ann.")]
    rows = [{"prompt": prompt, "completion": answer, "source": "P", "source_id": 7} for prompt, answer in pairs]
    dataset.pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    address = f"/{TOKEN}/data/handbook/pairs"
    page = soup(client.get(address))
    assert [answer.text for answer in page.select(".group mark")] == ["Ann.", HOSTILE]
    first, _, last = (field["value"] for field in page.select("[name=key]"))
    edit = {"key": first, "also": page.select_one("[name=also]")["value"], "prompt": "Whó?", "completion": "A\r\nB"}
    assert "Fill in both" in client.post(f"{address}/edit", data=edit | {"prompt": " "}).text
    client.post(f"{address}/edit", data=edit)
    client.post(f"{address}/edit", data={"delete": last})
    stale = client.post(f"{address}/edit", data=edit | {"prompt": "Typed later"})
    assert (stale.status_code, "Typed later" in stale.text) == (400, True)
    assert [json.loads(line) for line in dataset.pairs.read_text("utf-8").splitlines()] == [
        rows[0] | {"prompt": "Whó?", "completion": "A\nB", "written_by": None},
        rows[2] | {"completion": "A\nB"},
    ]


def test_a_run_from_the_command_line_shows_its_curve_and_continues(client, run, started):
    assert "Finished" in soup(client.get(f"/{TOKEN}/")).select_one(".list li").text
    for tab in ("results", "try", "answers", "export"):
        assert client.get(f"/{TOKEN}/runs/prose/{tab}").status_code == 200
    chart = soup(client.get(f"/{TOKEN}/runs/prose/train")).select_one("#curve")
    top = float(chart.select("text[dy='4']")[-1].text)
    heights = [float(point.split(",")[1]) for point in chart.polyline["points"].split()]
    losses = [row["loss"] for row in metrics(run) if "loss" in row]
    assert [top * (1 - height / 100) for height in heights] == pytest.approx(losses, abs=0.001)

    RunFolder(run).note(state="running")  # as a reboot leaves it
    assert soup(client.get(f"/{TOKEN}/runs/prose/results", follow_redirects=True)).h2.text == "Interrupted"
    client.post(f"/{TOKEN}/runs/prose/continue")
    assert started == [["resume", str(run)]]


@pytest.mark.slow
def test_a_run_in_a_terminal_holds_up_others_and_can_be_stopped(client, workspace, text_file):
    out = workspace.root / "long"
    process = forked(["train", text_file, *flags(TINY | {"steps": 10**6, "out": out})])
    try:
        wait_for_a_step(process, out)
        assert workspace.busy_with() == "long"
        assert client.post(f"/{TOKEN}/runs/long/delete").status_code == 409
        client.post(f"/{TOKEN}/runs/long/stop")
        process.join(120)
    finally:
        process.kill()
    assert soup(client.get(f"/{TOKEN}/runs/long/train")).h2.text == "Stopped"
    assert (workspace.busy_with(), bool(RunFolder(out).checkpoints.steps())) == (None, True)


@pytest.mark.slow
def test_the_box_shows_what_a_tagger_marks_and_what_a_search_finds(client, workspace, encoder, tmp_path):
    rows = [{"text": f"My aunt sees {n} <b>", "entities": [[3, 7, "<i>"]]} for n in range(40)]
    shoestring.train(rows, model=encoder, objective="tag", steps=60, lr=0.003, out=workspace.root / "tagger")
    marked = soup(client.get(f"/{TOKEN}/runs/tagger/try", query_string={"text": "My aunt sees 7 <b>"})).select_one(
        ".marked"
    )
    assert (marked.text, [*marked.mark.strings]) == ("My aunt<i> sees 7 <b>", ["aunt", "<i>"])

    faq = write_faq(tmp_path / "faq.csv")
    search = shoestring.train(faq, model=encoder, objective="embed", steps=5, out=workspace.root / "search").out
    page = soup(client.get(f"/{TOKEN}/runs/search/try", query_string={"text": "Who paints?"}))
    with shoestring.load(search) as model:
        expected = [match.text for match in model.predict(["Who paints?"], passages=faq)[0].passages]
    assert [cell.text for cell in page.select(".result .text")] == expected
    assert sorted(expected) == sorted(FAQ.values())


def test_a_damaged_run_is_listed_with_its_cause(client, run):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format": 99}))
    assert "Failed" in client.get(f"/{TOKEN}/").text
    assert "Upgrade Shoestring" in soup(client.get(f"/{TOKEN}/runs/prose/train")).select_one(".error").text


def test_the_server_imports_no_large_library():
    code = "import sys, shoestring.cli, shoestring.ui.server; print(*{'torch', 'numpy', 'matplotlib'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


def test_the_bundled_example_is_the_tutorials():
    bundled = resources.files("shoestring.ui").joinpath("static", "faq.csv").read_bytes()
    assert bundled == (Path(__file__).parents[2] / "examples/faq.csv").read_bytes()
