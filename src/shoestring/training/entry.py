"""Running a run to its end, for the command line and for Python alike."""

import contextlib
import gc
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from shoestring.distributed.coordinator import dismiss, follow
from shoestring.distributed.process_group import ProcessGroup, joined
from shoestring.errors import DiskError, InputError, Interrupted, ShoestringError
from shoestring.runs.events import redacted
from shoestring.runs.folder import RunFolder, is_run, without_secrets
from shoestring.runs.status import read_status
from shoestring.settings.rewards import require_named_code
from shoestring.settings.schema import Settings, StrPath
from shoestring.system.files import remedy
from shoestring.system.power import staying_awake
from shoestring.system.signals import StopRequest
from shoestring.training.alarms import RolledBack
from shoestring.training.comparison import finish_with_a_comparison
from shoestring.training.job import job_from
from shoestring.training.loop import Loop
from shoestring.training.monitor import RunMonitor
from shoestring.training.observer import Observer
from shoestring.training.run import open_run


@dataclass(frozen=True)
class TrainResult:
    out: Path
    state: Literal["finished", "stopped"]
    step: int
    tokens: int
    loss: float | None
    val_loss: float | None  # of the latest evaluation
    val_bpb: float | None
    model_step: int | None = None  # of the checkpoint in `model/`
    val_accuracy: float | None = None  # of a classifier


def _result(folder: RunFolder) -> TrainResult:
    status = read_status(folder)
    fields = {name: status[name] for name in ("state", "step", "tokens", "loss", "val_loss", "val_bpb", "val_accuracy")}
    return TrainResult(folder.path, **fields, model_step=folder.record().model_step)


def _where_it_stands(folder: RunFolder) -> str:
    if not folder.config_file.exists():
        return "Run the same command again."
    saved = max(folder.checkpoints.steps(), default=0)
    taken = read_status(folder)["step"]
    lost = f"; steps {saved + 1} to {taken} will be taken again" if taken > saved else ""
    kept = f"Step {saved} is saved" if saved else "Nothing is saved yet"
    return f"{kept}{lost}. Continue with: shoestring resume {shlex.quote(str(folder.path))}"


@contextlib.contextmanager
def _noting_the_end(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (Interrupted, OSError, ShoestringError) as error:
        with contextlib.suppress(OSError):  # the disk may be the trouble; `status` then says "interrupted"
            if folder.record().state == "running" and not isinstance(error, InputError):
                state = "failed" if getattr(error, "exit_code", 75) == 1 else "stopped"
                folder.note(state=state, reason=redacted(str(error).splitlines()[0].removeprefix("stopped by ")))
        raise


def _train(
    given: Settings,
    folder: RunFolder,
    observer: Observer,
    monitor: RunMonitor,
    stop: StopRequest,
    process_group: ProcessGroup | None,
) -> TrainResult:
    try:
        with folder.claim(), monitor.connected(given), _noting_the_end(folder):
            while True:
                opening = open_run(given, folder, observer, stop, process_group, monitor.began)
                with contextlib.suppress(RolledBack), opening as run:
                    monitor.tracker.start(
                        folder.path, str(folder.record().id), run.start.step, without_secrets(run.config)
                    )
                    Loop(run, observer, monitor).run(stop)
                    return _result(folder)
    except Interrupted as signal:
        signal.add_note(_where_it_stands(folder))
        raise
    except OSError as error:
        raise DiskError(
            f"reading or writing {error.filename or folder.path} failed: {error.strerror or error}.\n"
            f"{remedy(error)}. {_where_it_stands(folder)}"
        ) from error


def _lead(
    given: Settings,
    folder: RunFolder,
    observer: Observer,
    stop: StopRequest,
    process_group: ProcessGroup | None,
    began: float,
) -> TrainResult:
    monitor = RunMonitor(given, folder, stop, began)
    try:
        result = _train(given, folder, observer, monitor, stop, process_group)
    except (Exception, Interrupted) as error:
        monitor.tell("stopped", " ".join([str(error), *getattr(error, "__notes__", ())]))
        raise
    score = "" if result.val_loss is None else f", validation loss {result.val_loss:.4f}"
    monitor.tell(result.state, f"{result.state.capitalize()} at step {result.step}{score}.")
    return result


def run_folder(given: Settings) -> RunFolder:
    if given.out is None:
        raise InputError("no run folder was given.\nAdd --out, such as --out runs/first.")
    return RunFolder(Path(given.out).expanduser())


def run_training(given: Settings, observer: Observer, began: float) -> tuple[TrainResult, bool]:
    """Also return whether this process led the run, and so has its folder.

    `--time` and `--deadline` count from `began`, a value of time.monotonic.
    """
    folder = run_folder(given)
    result, has_led = _take_part(given, folder, observer, began)
    if has_led and result.state == "finished":
        gc.collect()  # the engine's memory is needed
        finish_with_a_comparison(folder, result.step, observer)
    return result, has_led


def _take_part(given: Settings, folder: RunFolder, observer: Observer, began: float) -> tuple[TrainResult, bool]:
    stop = StopRequest()
    # A restart may number the machines anew, so the one that has got furthest leads.
    claim = max(folder.checkpoints.steps(), default=0) + is_run(folder.path)
    with stop.listening(), staying_awake(), joined(claim, lambda: stop.number) as process_group:
        if process_group is None:
            return _lead(given, folder, observer, stop, None, began), True
        if process_group.rank:
            return TrainResult(folder.path, **follow(given, process_group, stop, job_from)), False
        try:
            result = _lead(given, folder, observer, stop, process_group, began)
        except (Exception, Interrupted) as error:
            dismiss(process_group, None, error)
            raise
        dismiss(process_group, {name: value for name, value in asdict(result).items() if name != "out"}, None)
        return result, True


def settings_to_resume(run: StrPath, given: Settings) -> Settings:
    folder = RunFolder.existing(Path(run).expanduser())
    if not folder.written_settings().given():
        raise InputError(
            f"{folder.config_file} is missing or empty, and only it named the run's data.\n"
            f"Name that again, and the run goes on: shoestring train DATA --out {shlex.quote(str(folder.path))}"
        )
    given = given.changed(out=str(folder.path))
    require_named_code(folder.settings().reward, given.reward, str(folder.path))
    return given if folder.has_started else given.over(folder.settings())
