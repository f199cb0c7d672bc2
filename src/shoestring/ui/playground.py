"""The one process in which a run's model answers what is typed on the page."""

import json
import subprocess
import threading
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from shoestring.ui.jobs import spawn

_IDLE_S = 300  # after which its memory is given back
_ENDED = "the model's process ended, perhaps for lack of memory.\nClose other programs, and try again."


class Playground:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: object = None
        self._idle: threading.Timer | None = None

    def _process_for(self, run: Path, step: int | None) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None or self._loaded != (run, step):
            self.close()
            self._process = spawn("playground", run, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._loaded = (run, step)
        return self._process

    def ask(self, run: Path, step: int | None, request: Mapping[str, object]) -> Generator[dict[str, Any], None, None]:
        """Yield the replies of `workers/playground.py` as they come."""
        with self._turn:
            if self._idle:
                self._idle.cancel()
            process = self._process_for(run, step)
            assert process.stdin
            assert process.stdout
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            lines = iter(process.stdout.readline, b"\n")  # an empty line ends the answer
            try:
                for line in lines:
                    yield json.loads(line) if line else {"error": _ENDED}
                    if not line:
                        break
            finally:
                all(lines)  # if the reader has left, the rest must not pass for the next answer
                self._idle = threading.Timer(_IDLE_S, self.close)
                self._idle.daemon = True
                self._idle.start()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
