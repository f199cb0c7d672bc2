"""Copies checkpoints elsewhere in the background, and brings the newest back on another machine."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from shoestring.errors import InputError, MirrorError
from shoestring.mirror.claim import Claim, ClaimLost
from shoestring.mirror.remotes import open_remote
from shoestring.mirror.snapshots import Mirrored, Snapshots
from shoestring.monitoring.watchdog import Alarm
from shoestring.runs.events import redacted
from shoestring.settings.units import format_duration
from shoestring.system.files import read_json

MEMORY_BYTES = 64_000_000  # a part of an upload, in the copies that the libraries make of it
_FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 60.0
_TRIES = 3  # failures in a row before an alarm, and before the last upload is given up
_BEHIND_S = 1800.0
# Timed if a deadline needs the speed before an upload has shown it.
_SAMPLE = "shoestring-speed-test"
_SAMPLE_BYTES = 2**22
_ASSUMED_RATE = 2e6  # bytes a second, if even that fails
log = logging.getLogger(__name__)


def _cause(error: BaseException) -> str:
    return redacted(f"{type(error).__name__}: {error}".splitlines()[0].rstrip("."))


class Mirror:
    """Creating it claims the mirror, and fetches its newest sound checkpoint if the folder has none as new."""

    def __init__(self, url: str, local: Mirrored) -> None:
        self.where = redacted(url)
        self._local = local
        self._changed = threading.Condition()
        self._wanted: tuple[int, dict[str, Any]] | None = None  # the step, and the facts of its snapshot
        self._since = 0.0
        self._failures = 0
        self._error = ""
        self._rate = 0.0
        self._is_lost = self._has_warned = False
        self._closed = threading.Event()
        with contextlib.ExitStack() as undo:
            try:
                remote = self._remote = open_remote(url)
                self._snapshots = Snapshots(remote, local)
                self._claim = Claim(remote, self.where)
                undo.callback(self.close, 10.0)
                self._beating = threading.Thread(
                    target=self._beat, args=(remote.beat_s,), name="mirror claim", daemon=True
                )
                self._beating.start()
                self._present = self._snapshots.catch_up(self._run_id(), self._newest_sound_step(), self.where)
            except InputError:
                raise
            except Exception as error:  # each file system has errors of its own
                raise InputError(
                    f"the mirror {self.where} cannot be read or written ({_cause(error)}).\n"
                    "Check its address, the network and your access. Nothing was trained."
                ) from None
            undo.pop_all()
        threading.Thread(target=self._work, name="mirror", daemon=True).start()

    def _run_id(self) -> str | None:
        record = read_json(self._local.folder / self._local.small_files[-1]) or {}
        return record.get("id") if self._local.checkpoints.steps() else None

    def _newest_sound_step(self) -> int:
        with contextlib.suppress(InputError), self._local.checkpoints.reading() as checkpoint:
            return checkpoint.progress.step
        return 0

    def submit(self, step: int, best: int | None = None, base: Mapping[str, str] | None = None) -> None:
        """Have this checkpoint uploaded, in place of any that still waits. `base` are checksums of files in base/."""
        with self._changed:
            self._since = self._since if self._wanted else time.monotonic()
            self._wanted = step, {"id": self._run_id(), "best": best, "base": dict(base or {})}
            self._changed.notify_all()

    def forget_from(self, step: int) -> None:
        """The run has gone back, so what was uploaded for this step and later ones is out of date."""
        self._present = {number for number in self._present if number < step}

    def _send(self, step: int, facts: dict[str, Any]) -> None:
        for number in dict.fromkeys(filter(None, (step, facts["best"]))):
            if number not in self._present and (number == step or number in self._local.checkpoints.steps()):
                self._claim.check()
                began = time.monotonic()
                size = self._snapshots.send(number, self._claim.owner, facts, self._claim.check)
                self._rate = size / max(time.monotonic() - began, 1e-3)
                self._present.add(number)
        self._snapshots.prune(step, facts["best"], self._claim.owner)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted or self._closed.is_set())
                if self._closed.is_set() or (wanted := self._wanted) is None:
                    return
            try:
                self._send(*wanted)
            except Exception as error:  # a failed upload never ends the run
                self._note_failure(error)
                if self._is_lost:
                    return
                with self._changed:
                    self._changed.wait(min(_FIRST_PAUSE_S * 2 ** min(self._failures - 1, 10), _LONGEST_PAUSE_S))
                continue
            with self._changed:
                self._wanted = None if self._wanted is wanted else self._wanted
                self._since = time.monotonic()
                self._failures = 0
                self._has_warned = False
                self._changed.notify_all()

    def _note_failure(self, error: Exception) -> None:
        with self._changed:
            self._is_lost |= isinstance(error, ClaimLost)
            self._failures = self._failures + 1
            self._error = str(error) if self._is_lost else _cause(error)
            self._changed.notify_all()

    def _beat(self, every_s: float) -> None:
        while not self._closed.wait(every_s):
            try:
                self._claim.renew()
            except ClaimLost as error:
                self._note_failure(error)
                return
            except Exception as error:  # the uploads will tell, if it lasts
                log.debug("The mirror's claim was not renewed (%s).", _cause(error))

    def check(self) -> Alarm | None:
        """An alarm when the mirror falls behind, and a lasting one if another machine has taken it."""
        with self._changed:
            if self._is_lost:
                return Alarm("mirror", self._error, lasts=True)
            waited = time.monotonic() - self._since
            if self._has_warned or not self._wanted or (self._failures < _TRIES and waited < _BEHIND_S):
                return None
            self._has_warned = True
            cause = self._error if self._failures else "the upload is slow"
            return Alarm("mirror", f"the mirror is {format_duration(waited)} behind ({cause})")

    def seconds_for(self, size: int) -> float:
        """To upload a checkpoint of that size, after any that is on its way."""
        self._rate = self._rate or self._sample_rate()
        return (1 + bool(self._wanted)) * size / self._rate

    def _sample_rate(self) -> float:
        try:
            began = time.monotonic()
            self._remote.write(_SAMPLE, os.urandom(_SAMPLE_BYTES))
            seconds = time.monotonic() - began
            self._remote.remove([_SAMPLE])
        except Exception:  # the uploads will tell
            return _ASSUMED_RATE
        return _SAMPLE_BYTES / max(seconds, 1e-3)

    def _is_settled(self) -> bool:
        return not self._wanted or self._is_lost or self._failures >= _TRIES

    def wait(self) -> None:
        """Return once the last submitted checkpoint is in the mirror."""
        with self._changed:
            self._failures = 0
            self._changed.notify_all()
            if not self._changed.wait_for(self._is_settled, 2):
                log.info("Waiting for the upload to %s.", self.where)
                self._changed.wait_for(self._is_settled)
            if self._wanted:
                raise MirrorError(
                    f"step {self._wanted[0]} is saved in {self._local.folder}, but did not reach {self.where} "
                    f"({self._error}).\n"
                    "Run the same command again to upload it."
                )

    def close(self, timeout_s: float) -> None:
        """Give up the claim, if that can be done in time. Otherwise it expires."""

        def release() -> None:
            self._beating.join()
            with contextlib.suppress(Exception):
                self._claim.release()

        self._closed.set()
        with self._changed:
            self._changed.notify_all()
        (thread := threading.Thread(target=release, daemon=True)).start()
        thread.join(timeout_s)
