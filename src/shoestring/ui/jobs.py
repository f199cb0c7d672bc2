"""A command in a process that outlives the server. All that is known of it is in its folder."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import psutil

from shoestring.settings.declaration import flag
from shoestring.system.files import read_json, write_json

JobState = Literal["none", "waiting", "running", "stopping", "done", "failed", "stopped", "interrupted"]
LIVE = ("waiting", "running", "stopping")
_LOG_BYTES = 30_000  # the end of a log that is read
_SIGNALLED = 128  # an exit code above this names a signal
_ERROR = re.compile(r"^error: (.*(?:\n {7}.*)*)", re.MULTILINE)
_PROGRESS = re.compile(r"(Downloading .*)\.|([A-Z].*: \d+%)|([A-Z].*)\.\.\.")
_starting = threading.RLock()  # held until a new job's files name its process


def as_flags(settings: Mapping[str, object]) -> list[str]:
    words: list[str] = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return words


def as_command(arguments: Sequence[str]) -> str:
    return shlex.join(["shoestring", *arguments])


def spawn(worker: str, *arguments: object, **options: Any) -> "subprocess.Popen[bytes]":
    """Start a module of `workers`. Under -P, no file in the working folder can stand in for a library."""
    command = [sys.executable, "-P", "-m", f"shoestring.ui.workers.{worker}", *map(str, arguments)]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    # A session of its own, and on Windows a hidden console of its own: closing the terminal does not reach it.
    flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    return subprocess.Popen(command, env=environment, start_new_session=True, creationflags=flags, **options)


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.began_file = folder / "began"  # written once its turn has come
        self.exit_file = folder / "exit.json"
        self._stop_file = folder / "stop"
        self._log_file = folder / "log.txt"

    @property
    def request(self) -> dict[str, Any]:
        return read_json(self.folder / "job.json") or {}

    @property
    def arguments(self) -> list[str]:
        return list(self.request.get("arguments", ()))

    @property
    def command(self) -> str:
        return as_command(self.arguments)

    def start(
        self,
        arguments: Sequence[str],
        *,
        module: str = "shoestring",
        queue: Path | None = None,
        cwd: Path | None = None,
        **notes: object,
    ) -> None:
        """Do nothing if it is under way. With `queue`, a folder of runs, it first waits for the others there."""
        with _starting:
            if self.is_live:
                return
            self.remove()
            self.folder.mkdir(parents=True, exist_ok=True)
            request = {"module": module, "arguments": [*arguments], "queue": queue and str(queue), "time": time.time()}
            write_json(self.folder / "job.json", notes | request)
            with self._log_file.open("wb") as log:
                process = spawn("job", self.folder, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            threading.Thread(target=process.wait, daemon=True).start()
            write_json(self.folder / "process.json", {"pid": process.pid})

    def _process(self) -> psutil.Process | None:
        """After a reboot its number may be another program's, which does not have this folder as an argument."""
        if pid := (read_json(self.folder / "process.json") or {}).get("pid"):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                return process if str(self.folder) in process.cmdline() else None
        return None

    @property
    def state(self) -> JobState:
        with _starting:
            if not self.request:
                return "none"
            is_alive = self._process() is not None
        code = (read_json(self.exit_file) or {}).get("code")
        if code == 0:
            return "done"
        if self._stop_file.exists():
            return "stopping" if is_alive else "stopped"
        if code is not None:
            return "stopped" if code > _SIGNALLED else "failed"
        if is_alive:
            return "running" if self.began_file.exists() else "waiting"
        return "interrupted"

    @property
    def is_live(self) -> bool:
        return self.state in LIVE

    @property
    def changed_at(self) -> float:
        return max((file.stat().st_mtime for file in (self.folder, self._log_file) if file.exists()), default=0)

    def stop(self) -> None:
        if process := self._process():
            self._stop_file.touch()
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self.is_live and time.monotonic() < end:
            time.sleep(0.05)

    def remove(self) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def log(self) -> str:
        with contextlib.suppress(FileNotFoundError), self._log_file.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            return file.read().decode(errors="replace").replace("\r\n", "\n")
        return ""

    @property
    def activity(self) -> str:
        """What its last line says that it is doing, if that line is one of progress."""
        found = _PROGRESS.fullmatch(self.log.rstrip().rpartition("\n")[2])
        return next(filter(None, found.groups())) if found else ""

    @property
    def warnings(self) -> list[str]:
        return re.findall(r"^warning: (.*)", self.log, re.MULTILINE)

    @property
    def error(self) -> str:
        """Why it failed: the cause, and the fix on the next line."""
        log = self.log
        if errors := _ERROR.findall(log):
            return re.sub(r"\n {7}", "\n", errors[-1])
        last_line = log.rstrip().rpartition("\n")[2]
        return f"it ended with an error that Shoestring did not expect: {last_line}\nTry again, or report it."
