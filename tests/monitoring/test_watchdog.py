import contextlib
import http.server
import itertools
import json
import math
import random
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
from support import TINY, assert_same_run, events, flags, learned, metrics, snapshot

import shoestring
from shoestring.engine.step import Engine, Outcome
from shoestring.loop import Watchdog
from shoestring.monitoring import watchdog
from shoestring.training import loop

RECIPE = TINY | {"steps": 30, "eval_every": 10, "keep": 1}


@pytest.fixture(scope="module")
def unbroken(text_file, tmp_path_factory):
    return shoestring.train(text_file, out=tmp_path_factory.mktemp("unbroken") / "run", **RECIPE).out


def inject(monkeypatch, trouble):
    """`trouble(step, call, outcome)` gives the outcome that the loop is to see."""
    real, calls = Engine.gradients, itertools.count(1)
    monkeypatch.setattr(
        Engine, "gradients", lambda self, batch, step: trouble(step, next(calls), real(self, batch, step))
    )


def alarms(run):
    return [(row["step"], row["kind"]) for row in events(run) if row["event"] == "alarm"]


def test_healthy_runs_raise_no_alarm(unbroken, trained):
    assert not alarms(unbroken) + alarms(trained)
    chance, dog = random.Random(0), Watchdog()
    assert not any(dog.check_loss(2 + 6 / step**0.5 + chance.gauss(0, 0.4)) for step in range(1, 20_000))
    times = [1.0] * 30 + [28_800.0] + [1.0] * 5 + [9.0] * 7 + [1.0] + [2.5] * 60  # a night's sleep, a busy minute
    assert not any(map(dog.check_speed, times))


def test_a_passing_nan_is_not_applied_and_costs_no_bit(text_file, unbroken, tmp_path, monkeypatch):
    def once(step, call, outcome):
        return Outcome(outcome.loss, math.nan) if call == 15 else outcome

    inject(monkeypatch, once)
    run = shoestring.train(text_file, out=tmp_path / "run", **RECIPE).out
    assert_same_run(run, unbroken)
    assert alarms(run) == [(15, "non-finite")]
    assert (run / "checkpoints/step-000014").is_dir()


def test_a_lasting_nan_stops_the_run_with_its_reason(command, text_file, tmp_path, monkeypatch):
    inject(monkeypatch, lambda step, call, outcome: Outcome(math.inf, 1.0) if step == 15 else outcome)
    code, _, err = command("train", text_file, "--out", tmp_path / "run", *flags(RECIPE))
    status = json.loads(command("status", tmp_path / "run", "--json")[1])
    assert (code, status["state"], status["step"], status["checkpoints"]) == (1, "failed", 14, [10, 14])
    assert "3 times in a row" in err
    assert "the loss is inf" in command("status", tmp_path / "run")[1]


@pytest.mark.parametrize("lasting", [False, True])
def test_a_spike_keeps_the_state_before_it_and_stops_the_run_if_it_lasts(
    text_file, unbroken, tmp_path, monkeypatch, lasting
):
    monkeypatch.setattr(watchdog, "_LASTING_SPIKE", 5)
    inject(monkeypatch, lambda step, _, o: o._replace(loss=o.loss + 20) if step == 22 or (lasting and step > 22) else o)
    with pytest.raises(shoestring.ShoestringError, match="for 5 steps") if lasting else contextlib.nullcontext():
        shoestring.train(text_file, out=tmp_path / "run", **RECIPE)
    assert alarms(tmp_path / "run") == [(22, "spike"), (26, "spike")][: 1 + lasting]
    assert (tmp_path / "run/checkpoints/step-000021").is_dir()
    assert [row.get("lr") for row in metrics(tmp_path / "run")][:27] == [row.get("lr") for row in metrics(unbroken)][
        :27
    ]


def test_rolling_back_skips_the_batch_and_the_one_before_also_when_resumed(text_file, unbroken, tmp_path, monkeypatch):
    real, seen = Engine.gradients, []

    def gradients(self, batch, step):
        seen.append((step, key := batch.targets.tobytes()))
        outcome = real(self, batch, step)
        return outcome._replace(loss=30.0) if len(seen) >= 25 and key == seen[24][1] else outcome

    monkeypatch.setattr(Engine, "gradients", gradients)
    run = shoestring.train(text_file, out=tmp_path / "a", **RECIPE, rollback=True).out
    assert [step for step, _ in seen] == [*range(1, 26), *range(21, 31)]
    assert not {key for _, key in seen[23:25]} & {key for _, key in seen[25:]}
    assert learned(run)[:25] == learned(unbroken)[:25]
    assert [row["event"] for row in events(run)] == ["alarm", "rollback"]
    shoestring.train(text_file, out=tmp_path / "b", **RECIPE, rollback=True, stop_at=27)
    assert_same_run(shoestring.resume(tmp_path / "b").out, run)


def test_a_lasting_slowdown_is_caught_once(text_file, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def slow(step, _, outcome):
        clock.now += 9 if step > 12 else 1
        return outcome

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock.now, monotonic=time.monotonic))
    inject(monkeypatch, slow)
    assert alarms(shoestring.train(text_file, out=tmp_path / "run", **RECIPE).out) == [(20, "slow")]


def test_low_disk_is_an_alarm_and_then_a_resumable_stop(text_file, unbroken, tmp_path, monkeypatch):
    out, usage = tmp_path / "run", shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(watchdog, "_LASTING_SHORTAGE_S", 0)
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000_000))
        with pytest.raises(shoestring.DiskError, match="50 MB free"):
            shoestring.train(text_file, out=out, **RECIPE)
    assert alarms(out) == [(1, "disk"), (2, "disk")]
    assert_same_run(shoestring.resume(out).out, unbroken)


def test_notifications_arrive_and_their_secret_goes_nowhere(command, text_file, tmp_path, monkeypatch):
    received = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    inject(monkeypatch, lambda _, call, outcome: Outcome(math.nan, 1.0) if call == 3 else outcome)
    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "out": tmp_path / "run",
            "mirror": tmp_path / "m",
            "notify": f"json://127.0.0.1:{server.server_port}/s3cr3t",
        }
        said = [command("train", text_file, *flags(RECIPE | settings), *more) for more in (["--stop-at", 20], [])]
        server.shutdown()
    said.append(command("train", text_file, *flags(RECIPE | settings)))
    said.append(command("train", text_file, *flags(RECIPE | settings | {"notify": "nosuch://s3cr3t"})))
    assert sorted(message["title"] for _, message in received) == [
        f"Shoestring: run: {s}" for s in ("alarm", "finished", "stopped")
    ]
    assert {path for path, _ in received} == {"/s3cr3t"}
    assert [code for code, *_ in said] == [75, 0, 0, 2]
    assert "could not be sent" in said[2][2]
    assert "s3cr3t" not in str(said) + str(snapshot(tmp_path))
