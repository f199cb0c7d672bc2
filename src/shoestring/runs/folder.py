"""A run's folder: whose it is, who may write to it, and the settings that it remembers."""

import contextlib
import dataclasses
import json
import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomlkit
from filelock import FileLock, Timeout

from shoestring.errors import InputError
from shoestring.randomness import derive_seed
from shoestring.runs import formats
from shoestring.runs.checkpoints import Checkpoints
from shoestring.runs.events import Events, redacted
from shoestring.runs.metrics import Metrics
from shoestring.runs.record import KIND, FileRecord, ModelRecord, RunRecord, checked_record
from shoestring.runs.stored import Damaged, from_json
from shoestring.system.files import PARTIAL, read_json, without_length_limit, write_json, write_text
from shoestring.system.uncached import checksum

if TYPE_CHECKING:
    from shoestring.settings.run_config import RunConfig
    from shoestring.settings.schema import Settings

_RECORD = "run.json"
_LOCK = ".lock"
_COPIES = ".copies"  # of the small files that nothing else could bring back
_DATA = ".data"  # records that were given in memory
_DEBRIS = {_LOCK, _DATA, _RECORD + PARTIAL, ".DS_Store"}  # a folder with only these is as good as empty
log = logging.getLogger(__name__)


def _stored_record(run: Path) -> dict[str, Any] | None:
    """run.json, or its copy if it is damaged."""
    for path in (run / _RECORD, run / _COPIES / _RECORD):
        with contextlib.suppress(Damaged):
            return checked_record(read_json(path), run)
    return None


def is_run(path: Path) -> bool:
    path = without_length_limit(path)
    return any((read_json(each / _RECORD) or {}).get("kind") == KIND for each in (path, path / _COPIES))


def lost_record(path: Path) -> InputError | None:
    """The error for a folder that has a run's checkpoints, and no record of the run."""
    if not any(path.glob("checkpoints/step-*/manifest.json")):
        return None
    model = shlex.quote(str(path / "model"))
    otherwise = (
        f"train on from its model: --model {model} --out NEW"
        if (path / "model").is_dir()
        else "begin anew in another --out"
    )
    return InputError(
        f"{path / _RECORD} is missing or damaged, and the run has no sound copy of it. Nothing was changed.\n"
        f"Put it back from a backup or the run's mirror, or {otherwise}."
    )


def without_secrets(settings: "Settings") -> dict[str, Any]:
    values = {name.rstrip("_"): value for name, value in settings.changed(notify=None).given().items()}
    values |= {name: [*map(redacted, values[name])] for name in ("data", "val") if name in values}
    return values | ({"mirror": redacted(values["mirror"])} if "mirror" in values else {})


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = without_length_limit(path)
        self.name = os.path.basename(os.path.abspath(path))
        self.config_file = path / "config.toml"
        self.tokenizer = path / "tokenizer.json"
        self.model = path / "model"
        self.cache = path / "cache"
        self.data = path / _DATA
        self.base = path / "base"
        self.origin = path / "origin"  # the weights that a branch of a fine-tune began with
        self.teacher = path / "teacher"
        self.metrics = Metrics(path / "metrics.jsonl")
        self.events = Events(path)
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        if not is_run(path):
            if error := lost_record(path):
                raise error
            cause = f"has no sound {_RECORD}" if path.exists() else "does not exist"
            raise InputError(f"{path} is not a run: it {cause}.\nGive the folder that was `train`'s --out.")
        folder = cls(path)
        folder.record()
        return folder

    def record(self) -> RunRecord:
        values = _stored_record(self.path)
        if values is not None:
            return from_json(RunRecord, values)
        if error := lost_record(self.path):
            raise error
        return RunRecord(formats.RUN, "preparing")

    def note(self, **fields: object) -> None:
        """Set these fields of `RunRecord`. All other keys stay as they are, those that we do not know too."""
        before = _stored_record(self.path) or {"kind": KIND, "format": formats.RUN, "state": "preparing"}
        values = before | json.loads(json.dumps(fields, default=dataclasses.asdict))
        write_json(self.path / _RECORD, values)
        if values["state"] != "preparing":
            (self.path / _COPIES).mkdir(exist_ok=True)
            write_json(self.path / _COPIES / _RECORD, values)

    def keep_copy(self, file: Path, text: str) -> None:
        (self.path / _COPIES).mkdir(exist_ok=True)
        write_text(self.copy_of(file), text)

    def copy_of(self, file: Path) -> Path:
        return self.path / _COPIES / file.name

    @property
    def has_started(self) -> bool:
        return is_run(self.path) and self.record().has_started

    def base_record(self) -> ModelRecord:
        base = self.record().base
        assert base is not None, "the run is no fine-tune"
        return base

    def base_files(self) -> list[Path]:
        """The weights of the model that the run fine-tunes, checked."""
        base = self.base_record()
        for name, expected in base.files.items():
            if not (self.base / name).is_file() or checksum(self.base / name) != expected:
                raise InputError(
                    f"{self.base / name} is missing or has changed.\nPut back that file of {base.name} as it was."
                )
        return [self.base / name for name in base.files]

    def note_model(self, step: int, known_checksums: dict[str, str]) -> None:
        """Record what `model/` holds, and mark the run finished."""
        files = {
            file.name: FileRecord(file.stat().st_size, known_checksums.get(file.name) or checksum(file))
            for file in self.model.iterdir()
            if file.is_file()
        }
        self.note(state="finished", model_step=step, model_files=files)

    def has_sound_model(self, step: int) -> bool:
        """Whether `model/` is whole, and is that step's."""
        record = self.record()
        if record.model_step != step or not record.model_files:
            return False
        for name, expected in record.model_files.items():
            if not (self.model / name).is_file() or checksum(self.model / name) != expected.checksum:
                log.warning("%s is missing or has changed, and is written again.", self.model / name)
                return False
        return True

    def default_checkpoint(self) -> str:
        """A fine-tune overfits easily, and a run from scratch hardly ever."""
        can_choose = self.record().base and not self.record().ships_last
        return "best" if can_choose and self.checkpoints.best(self.metrics.val_losses()) else "last"

    def settings(self) -> "Settings":
        """With the recipe that run.json recorded, whatever has been done to config.toml since."""
        from shoestring.settings.schema import Settings

        recipe = self.record().recipe
        return Settings.parse(recipe | {"format": formats.RUN if recipe else None}).over(self.written_settings())

    def config(self) -> "RunConfig":
        """Of a run that has started."""
        from shoestring.settings.run_config import RunConfig

        return RunConfig.of(self.settings())

    def written_settings(self) -> "Settings":
        """config.toml, or its copy if it is missing or empty. With neither, the recipe in run.json must do."""
        from shoestring.settings.schema import Settings, read_config

        for path in (self.config_file, self.copy_of(self.config_file)):
            if path.is_file() and path.read_bytes().strip(b"\0 \r\n"):
                try:
                    return read_config(path)
                except InputError as error:
                    raise InputError(
                        f"{error}\nOr delete {path}, and the run goes on with the settings that it had."
                    ) from None
        return Settings()

    def write_settings(self, settings: "Settings") -> None:
        text = tomlkit.dumps(without_secrets(settings.changed(stop_at=None)))
        write_text(self.config_file, text)
        self.keep_copy(self.config_file, text)

    def change_length(self, steps: int) -> None:
        """At no moment do config.toml and run.json name different lengths, which would pass for the user's edit."""
        settings = self.written_settings()
        self.write_settings(settings.changed(steps=None))
        self.note(recipe=self.record().recipe | {"steps": steps}, first_steps=steps, enough_loss=None)
        self.write_settings(settings.changed(steps=steps))

    def scratch(self, settings: "Settings") -> Path:
        """A folder that is this run's alone, and is emptied at every start and end."""
        if settings.scratch is None:
            return self.path / "scratch"
        parent = without_length_limit(Path(settings.scratch).expanduser())
        return parent / f"shoestring-{derive_seed(self.path.resolve()):016x}"

    def is_locked(self) -> bool:
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # read-only, so nobody is training in it
            return False

    def require_ours(self) -> None:
        """It must be a run, empty, or not there yet."""
        if is_run(self.path):
            self.record()
        elif self.path.is_file() or (self.path.exists() and {path.name for path in self.path.iterdir()} - _DEBRIS):
            raise lost_record(self.path) or InputError(
                f"{self.path} already exists and is not a Shoestring run. It was left as it is.\n"
                "Choose a new or empty folder for --out."
            )

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder if need be, and keep other processes out. Bad input takes a new one away again."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.require_ours()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK, timeout=1).acquire()  # `status` holds it for a moment
        except Timeout:
            raise InputError(
                f"another process is training in {self.path}.\nWait for it, stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}.\nChoose another --out.") from None
        is_new = not is_run(self.path)
        try:
            with lock:
                if is_new:
                    self.note(state="preparing")
                yield
        except InputError:
            if is_new and not self.has_started:
                self._take_back(created)
            raise

    def _take_back(self, created: list[Path]) -> None:
        for folder in (
            self.cache,
            self.data,
            self.base,
            self.origin,
            self.teacher,
            self.checkpoints.folder,
            self.path / _COPIES,
        ):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.config_file, self.tokenizer, self.path / _RECORD, self.path / _LOCK):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # somebody has put something there
            for folder in created:
                folder.rmdir()
