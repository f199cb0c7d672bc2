import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import fsspec
import huggingface_hub
import pytest
from support import TINY, assert_same_run, events, flags, forked, snapshot, wait_for_a_step
from support.published import publish, write_faq

import shoestring
from shoestring import InputError, MirrorError
from shoestring.mirror import mirror, remotes
from shoestring.runs.events import redacted
from shoestring.system import signals
from shoestring.training.observer import Observer

RECIPE = TINY | {"steps": 12, "eval_every": 4, "save_every": 2, "keep": 1}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(mirror, "_FIRST_PAUSE_S", 0.001)


@pytest.fixture(scope="module")
def unbroken(text_file, tmp_path_factory):
    return shoestring.train(text_file, out=tmp_path_factory.mktemp("unbroken") / "run", **RECIPE).out


@pytest.fixture
def train(text_file, tmp_path):
    def train(out="run", data=text_file, **settings):
        return shoestring.train(data, **RECIPE | {"out": tmp_path / out, "mirror": tmp_path / "mirror"} | settings)

    return train


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.unlink()
    path.write_bytes(content)


def mirrored_steps(folder):
    return sorted(int(path.parent.name.split("-")[1]) for path in folder.glob("snapshots/*/snapshot.json"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")
@pytest.mark.slow
def test_a_run_outlives_sigterm_a_flipped_bit_and_its_whole_folder(text_file, tmp_path):
    def start(data, out, **more):
        return forked(
            ["train", data, *flags(RECIPE | {"steps": 150, "eval_every": 50, "save_every": 10, "out": out} | more)]
        )

    def code_of(process):
        process.join(120)
        return process.exitcode

    out, copy = tmp_path / "run", shutil.copy(text_file, tmp_path / "elsewhere.txt")
    assert code_of(start(text_file, tmp_path / "unbroken")) == 0
    process = start(text_file, out, mirror=tmp_path / "mirror")
    for _ in range(3):
        wait_for_a_step(process, out)
    process.terminate()
    assert code_of(process) == 128 + signal.SIGTERM
    newest = max(out.glob("checkpoints/step-*"))
    assert mirrored_steps(tmp_path / "mirror")[-1] == int(newest.name[5:])
    flip_a_bit(newest / "weights.safetensors")
    assert code_of(start(text_file, out, mirror=tmp_path / "mirror", stop_at=120)) == 75
    shutil.rmtree(out)
    assert code_of(start(copy, out, mirror=tmp_path / "mirror")) == 0
    assert_same_run(out, tmp_path / "unbroken")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_after_sigterm_an_upload_that_hangs_is_not_waited_for(train, monkeypatch, caplog):
    released, gave_up = threading.Event(), []
    monkeypatch.setattr(signals, "_SAVING_S", 2.5)
    monkeypatch.setattr(remotes.FileSystemRemote, "upload", lambda *_: gave_up.append(released.wait(60)) or 1 / 0)
    monkeypatch.setattr(Observer, "recorded", lambda _, row: row["step"] == 3 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(shoestring.Interrupted):
        train()
    assert (gave_up, "no time to upload" in caplog.text) == ([], True)
    released.set()


def test_damage_in_the_mirror_falls_back_and_is_never_a_fresh_start(train, unbroken, tmp_path, caplog):
    train(stop_at=6)
    train(stop_at=8)
    shutil.copytree(tmp_path / "mirror", tmp_path / "all damaged")
    flip_a_bit(next(tmp_path.glob("mirror/snapshots/step-000008*/state.safetensors")))
    assert_same_run(train("new").out, unbroken)
    assert "step 8 is damaged" in caplog.text
    for number, index in enumerate(tmp_path.glob("all damaged/snapshots/*/snapshot.json")):
        index.write_text("{") if number else index.with_name("run.json").unlink()
    with pytest.raises(InputError, match="every checkpoint in"):
        train("other", mirror=tmp_path / "all damaged")
    assert not (tmp_path / "other").exists()


def test_the_mirror_stays_bounded_spares_other_files_and_wins_when_ahead(train, unbroken, tmp_path):
    mine = [tmp_path / "mirror/notes.txt", tmp_path / "mirror/snapshots/holiday/a.jpg"]
    mine[1].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    train("a", stop_at=2)
    for step in (4, 6, 8, 10):
        train("b", stop_at=step)
    assert mirrored_steps(tmp_path / "mirror") == [8, 10]
    assert len(os.listdir(tmp_path / "mirror/snapshots")) == 3
    assert shoestring.resume(tmp_path / "a", stop_at=10).step == 10
    assert {path.name for path in tmp_path.glob("a/checkpoints/step-*")} == {"step-000008", "step-000010"}
    assert_same_run(train("a").out, unbroken)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert train("c", steps=14).step == 14


def test_a_mirror_that_is_unusable_or_another_runs_is_refused(train, tmp_path):
    (tmp_path / "file").write_text("")
    for url in (tmp_path / "file/mirror", "nosuch://user:s3cr3t@host/a"):
        with pytest.raises(InputError, match="cannot be read or written") as error:
            train(mirror=url)
        assert "s3cr3t" not in str(error.value)
    train("a", stop_at=2)
    train("b", stop_at=4, mirror=None)
    before = snapshot(tmp_path / "mirror")
    with pytest.raises(InputError, match="holds another run"):
        train("b")
    assert snapshot(tmp_path / "mirror") == before


def test_secrets_are_taken_out_of_urls():
    text = "ftp://me:p@ss@host/a and https://host/b?sig=abc&x=1 but hf://datasets/a/b@main/c?.txt or s3://b/k"
    assert redacted(text) == "ftp://me:***@host/a and https://host/b?*** but hf://datasets/a/b@main/c?.txt or s3://b/k"


def test_a_live_claim_keeps_others_out_and_a_dead_one_expires(train, tmp_path, monkeypatch):
    def claim(age):
        (tmp_path / "mirror").mkdir(exist_ok=True)
        values = {"owner": "x", "host": "far-away", "pid": 1, "started": 0, "time": time.time() - age}
        (tmp_path / "mirror/shoestring-claim.json").write_text(json.dumps(values))

    claim(age=100)
    with pytest.raises(InputError, match=r"(?s)on far-away.*expires in 1m"):
        train()
    claim(age=200)
    train(stop_at=2)
    upload = remotes.FileSystemRemote.upload
    monkeypatch.setattr(remotes.FileSystemRemote, "upload", lambda *arguments: (claim(age=0), upload(*arguments)))
    with pytest.raises(shoestring.ShoestringError, match="far-away, has taken over"):
        train()
    assert mirrored_steps(tmp_path / "mirror") == [2]
    assert "far-away" in (tmp_path / "mirror/shoestring-claim.json").read_text()


def test_failing_uploads_raise_an_alarm_end_no_run_and_replace_nothing(train, unbroken, tmp_path, monkeypatch):
    train(stop_at=2)
    upload, failures, check = remotes.FileSystemRemote.upload, threading.Semaphore(0), mirror.Mirror.check

    def half(self, files):
        upload(self, dict(list(files.items())[:2]))
        failures.release()
        raise ConnectionResetError("gone")

    def check_after_four_failures(self):
        for _ in range(4 * (self._wanted is not None and not self._has_warned and self._wanted[0] == 4)):
            assert failures.acquire(timeout=60)
        return check(self)

    with monkeypatch.context() as patch:
        patch.setattr(remotes.FileSystemRemote, "upload", half)
        patch.setattr(mirror.Mirror, "check", check_after_four_failures)
        with pytest.raises(MirrorError, match=r"step 12 is saved.*gone"):
            train()
    assert_same_run(tmp_path / "run", unbroken)
    assert [row["kind"] for row in events(tmp_path / "run")] == ["mirror"]
    assert mirrored_steps(tmp_path / "mirror") == [2]
    train()
    assert len(os.listdir(tmp_path / "mirror/snapshots")) == 2
    assert_same_run(train("new").out, unbroken)


def test_before_any_upload_a_deadline_times_a_sample(train, tmp_path, monkeypatch):
    write = remotes.FileSystemRemote.write
    monkeypatch.setattr(mirror, "_SAMPLE_BYTES", 1)  # so the line seems to carry 100 bytes a second at most
    monkeypatch.setattr(remotes.FileSystemRemote, "write", lambda *arguments: (time.sleep(0.01), write(*arguments)))
    assert train(deadline="20m").step == 0
    assert not list((tmp_path / "mirror").iterdir())


def test_a_deadline_leaves_time_for_the_last_upload(train, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror.Mirror, "seconds_for", lambda self, _: 3600 * (self._run_id() is not None))
    result = train(deadline="1h")
    assert (result.state, result.step, mirrored_steps(tmp_path / "mirror")) == ("stopped", 2, [2])
    assert train(deadline="2h").state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "shipped_steps"), [({"augment": 0}, range(14)), ({}, [16])], ids=["its best", "its wordings"]
)
def test_a_lora_run_travels_with_its_base_and(tmp_path, recipe, shipped_steps):
    publish(tmp_path / "here/base")
    faq, other = (
        write_faq(tmp_path / "faq.csv"),
        write_faq(tmp_path / "val.csv", {f"Why {n}?": "Zzz qqq xxx" for n in range(40)}),
    )
    settings = {"val": other, "lora": 4, "steps": 16, "lr": 0.1, "eval_every": 1, "keep": 1, "mirror": tmp_path / "m"}
    settings |= recipe
    expected = shoestring.train(faq, model=tmp_path / "here/base", out=tmp_path / "a", **settings | {"mirror": None})
    shoestring.train(faq, model=tmp_path / "here/base", out=tmp_path / "b", **settings, stop_at=15)
    shutil.rmtree(tmp_path / "here")
    found = shoestring.train(faq, model=tmp_path / "there/base", out=tmp_path / "c", **settings)
    assert found.model_step == expected.model_step in shipped_steps
    assert_same_run(found.out, expected.out)


@pytest.fixture
def hub(monkeypatch):
    """A repository in a dictionary, behind the signatures of huggingface_hub's own calls."""
    api, files = mock.create_autospec(huggingface_hub.HfApi, instance=True), {}

    def commit(repo_id, operations, **_):
        for operation in operations:
            if isinstance(operation, huggingface_hub.CommitOperationDelete):
                del files[operation.path_in_repo]
            else:
                with operation.as_file() as file:
                    files[operation.path_in_repo] = file.read()

    def download(repo_id, filename, *, local_dir, **_):
        if filename not in files:
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        with open(path := os.path.join(local_dir, "file"), "wb") as file:
            file.write(files[filename])
        return path

    api.repo_exists.side_effect, api.list_repo_files.side_effect = (
        lambda *_, **__: bool(files),
        lambda *_, **__: [*files],
    )
    api.create_commit.side_effect, api.hf_hub_download.side_effect = commit, download
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    return api


def test_a_hub_repository_is_created_private_and_carries_the_run(train, unbroken, hub):
    for step in (2, 4, 6):
        train(mirror="hf://me/runs/first", stop_at=step)
    assert_same_run(train("new", mirror="hf://me/runs/first").out, unbroken)
    hub.create_repo.assert_called_once_with("me/runs", repo_type="model", private=True, exist_ok=True)
    assert hub.super_squash_history.called


class S3:
    """moto's server on the loopback. It keeps its objects in memory, so a kill loses them; they are put back."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.objects = {}

    def start(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    break
            time.sleep(0.1)
        self.files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        self.files.mkdir("bucket")
        for name, content in self.objects.items():
            self.files.pipe_file(name, content)

    def kill(self):
        self.objects = {name: self.files.cat_file(name) for name in self.files.find("bucket")}
        self.process.kill()
        self.process.wait()


@pytest.fixture
def s3(monkeypatch):
    server = S3()
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "s3cr3t"}
    for name, value in (
        variables | {"EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1", "DEFAULT_REGION": "us-east-1"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.start()
    yield server
    server.process.kill()
    server.process.wait()


@pytest.mark.slow
def test_s3_dies_in_mid_upload_and_nothing_is_lost(text_file, tmp_path, s3, monkeypatch):
    def train(out, **more):
        settings = {
            "model": "6m",
            "layers": 3,
            "batch": 1,
            "seq": 32,
            "steps": 6,
            "eval_every": 0,
        }  # files of several parts
        return shoestring.train(
            "s3://bucket/text.txt", **settings | {"out": tmp_path / out, "mirror": "s3://bucket/run"} | more
        ).out

    s3.files.pipe_file("bucket/text.txt", text_file.read_bytes())
    expected, read_into = train("unbroken", mirror=None), remotes.read_into
    with pytest.raises(InputError, match="cannot be read or written"):
        train("a", mirror="s3://no-such-bucket/run")
    train("a", stop_at=2)

    def read_and_kill(path, offset, view):
        if offset > 8 * 2**20 and s3.process.poll() is None:
            s3.kill()
        read_into(path, offset, view)

    with monkeypatch.context() as patch:
        patch.setattr(remotes, "read_into", read_and_kill)
        with pytest.raises(MirrorError, match="step 4 is saved"):
            train("a", stop_at=4)
    assert [name.split("-")[1] for name in s3.objects if name.endswith("snapshot.json")] == ["000002"]
    s3.objects.pop("bucket/run/shoestring-claim.json")  # it is this very process's, and so would not expire at once
    s3.start()
    assert_same_run(train("b"), expected)
    assert b"s3cr3t" not in b"".join(s3.files.cat("bucket/run", recursive=True, on_error="omit").values())
