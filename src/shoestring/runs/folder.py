"""A run's folder: whose it is, who may write to it, and the settings that it remembers."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomlkit
from filelock import FileLock, Timeout

from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.runs.checkpoints import Checkpoints
from shoestring.runs.events import Events, redacted
from shoestring.runs.metrics import Metrics
from shoestring.runs.record import RunRecord, parse_record
from shoestring.settings.randomness import derive_seed
from shoestring.system.files import PARTIAL, read_json, write_json, write_text
from shoestring.system.uncached import checksum

if TYPE_CHECKING:  # pydantic takes as long to load as all the rest of `status`
    from shoestring.settings.schema import Settings

_RECORD, _LOCK = "run.json", ".lock"
_DEBRIS = {_LOCK, _RECORD + PARTIAL, ".DS_Store"}  # a folder with only these is as good as empty


def is_run(path: Path) -> bool:
    return (read_json(path / _RECORD) or {}).get("kind") == "shoestring-run"


def without_secrets(settings: "Settings") -> dict[str, Any]:
    values = {name.rstrip("_"): value for name, value in settings.changed(notify=None).given().items()}
    values |= {name: [*map(redacted, values[name])] for name in ("data", "val") if name in values}
    return values | ({"mirror": redacted(values["mirror"])} if "mirror" in values else {})


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.tokenizer = path / "tokenizer.json"
        self.model = path / "model"
        self.cache = path / "cache"
        self.base = path / "base"
        self.teacher = path / "teacher"
        self.metrics = Metrics(path / "metrics.jsonl")
        self.events = Events(path)
        self.checkpoints = Checkpoints(path / "checkpoints")

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        if not is_run(path):
            cause = f"has no sound {_RECORD}" if path.exists() else "does not exist"
            raise InputError(f"{path} is not a run: it {cause}.\nGive the folder that was `train`'s --out.")
        folder = cls(path)
        folder.record()
        return folder

    def record(self) -> dict[str, Any]:
        """The contents of run.json."""
        record = read_json(self.path / _RECORD) or {}
        formats.require_known(record.get("format", 0), formats.RUN, self.path)
        return record

    def read_record(self) -> RunRecord:
        return parse_record(read_json(self.path / _RECORD), self.path)

    def update_record(self, **fields: object) -> None:
        """Set these fields of `RunRecord`. All other keys stay as they are, those that we do not know too."""
        self.note(**json.loads(json.dumps(fields, default=dataclasses.asdict)))

    def note(self, **fields: Any) -> None:
        write_json(self.path / _RECORD, {"kind": "shoestring-run", "format": formats.RUN} | self.record() | fields)

    @property
    def has_started(self) -> bool:
        """Until it has, a run holds nothing of value, and its recipe may change."""
        return is_run(self.path) and self.record()["state"] != "preparing"

    @property
    def is_tuning(self) -> bool:
        return bool(self.record().get("base"))

    def base_files(self) -> list[Path]:
        """The weights of the model that the run fine-tunes, checked."""
        base = self.record()["base"]
        for name, expected in base["files"].items():
            if not (self.base / name).is_file() or checksum(self.base / name) != expected:
                raise InputError(
                    f"{self.base / name} is missing or has changed.\nPut back that file of {base['name']} as it was."
                )
        return [self.base / name for name in base["files"]]

    def default_checkpoint(self) -> str:
        """A fine-tune overfits easily, and a run from scratch hardly ever."""
        return "best" if self.is_tuning and self.checkpoints.best(self.metrics.val_losses()) else "last"

    def settings(self) -> "Settings":
        """With the recipe that run.json recorded, whatever has been done to config.toml since."""
        from shoestring.settings.schema import Settings

        record = self.record()
        implied: dict[str, object] = (
            dict.fromkeys(("state_bits", "weight_bits", "activation_bits"), 32) if record["format"] == 1 else {}
        )
        implied |= {"objective": "causal"} if record.get("recipe") else {}
        return Settings.parse(implied | record.get("recipe", {})).over(self.written_settings())

    def written_settings(self) -> "Settings":
        from shoestring.settings.schema import read_config

        if not self.config.exists():
            raise InputError(f"{self.config} is missing.\nRun the `shoestring train` command again.")
        return read_config(self.config)

    def write_settings(self, settings: "Settings") -> None:
        write_text(self.config, tomlkit.dumps(without_secrets(settings.changed(stop_at=None))))

    def scratch(self, settings: "Settings") -> Path:
        """A folder that is this run's alone, and is emptied at every start and end."""
        if settings.scratch is None:
            return self.path / "scratch"
        return Path(settings.scratch).expanduser() / f"shoestring-{derive_seed(self.path.resolve()):016x}"

    def is_locked(self) -> bool:
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # read-only, so nobody is training in it
            return False

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder if need be, and keep other processes out. Bad input takes a new one away again."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        if is_run(self.path):
            self.record()
        elif not created and (self.path.is_file() or {path.name for path in self.path.iterdir()} - _DEBRIS):
            raise InputError(
                f"{self.path} already exists and is not a Shoestring run. It was left as it is.\n"
                "Choose a new or empty folder for --out."
            )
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
        for folder in (self.cache, self.base, self.teacher, self.checkpoints.folder):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.config, self.tokenizer, self.path / _RECORD, self.path / _LOCK):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # somebody has put something there
            for folder in created:
                folder.rmdir()
