"""A run's ties to the world outside its folder, for the length of one command."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

from shoestring.errors import InputError, Interrupted, MirrorError
from shoestring.mirror.mirror import Mirror
from shoestring.mirror.snapshots import Mirrored
from shoestring.monitoring.notify import Notifier
from shoestring.monitoring.trackers import Tracker
from shoestring.monitoring.watchdog import Alarm
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.settings.units import parse_duration
from shoestring.system.signals import StopRequest

NOTIFY_VARIABLE = "SHOESTRING_NOTIFY"
_SMALL_FILES = (
    "metrics.jsonl",
    "events.jsonl",
    "tokenizer.json",
    "reference.bin",
    "generated.safetensors",
    "config.toml",
    "run.json",
)
_SAFETY = 1.5  # on the time that stopping is expected to take
_SPARE_S = 5.0  # before a deadline, for exiting
log = logging.getLogger(__name__)


class RunMonitor:
    def __init__(self, given: Settings, folder: RunFolder, stop: StopRequest, began: float) -> None:
        self._folder = folder
        self._stop = stop
        self.began = began  # the command, by time.monotonic
        urls = given.notify or os.environ.get(NOTIFY_VARIABLE, "").split()
        self.notifier = Notifier(urls, folder.name)
        self.tracker = Tracker(None)
        self.mirror: Mirror | None = None

    def _asked(self, given: Settings) -> Settings:
        return given.over(self._folder.settings()) if self._folder.has_started else given

    @contextlib.contextmanager
    def connected(self, given: Settings) -> Iterator[None]:
        """The folder must be claimed. With a mirror, it may then hold a newer checkpoint than it did."""
        if url := self._asked(given).mirror:
            if "***" in url:
                raise InputError(f"the run's mirror, {url}, has a secret that was not stored.\nGive --mirror again.")
            self.mirror = Mirror(url, Mirrored(self._folder.path, _SMALL_FILES))
        try:
            self.tracker = Tracker(self._asked(given).track)
            yield
        finally:
            (closing := threading.Thread(target=self.tracker.close, daemon=True)).start()
            if self.mirror:
                self.mirror.close(self._stop.seconds_left(10))
            closing.join(self._stop.seconds_left(60))

    def tell(self, subject: str, message: str) -> None:
        """The last word of a command."""
        self.notifier.send(subject, message)
        self.notifier.wait(self._stop.seconds_left(15))

    def raise_alarm(self, step: int, alarm: Alarm) -> None:
        log.warning("Alarm at step %d: %s.", step, alarm.message)
        self.notifier.send("alarm", f"At step {step}, {alarm.message}.")
        with contextlib.suppress(OSError):  # the disk may be the trouble
            self._folder.events.note(step, "alarm", kind=alarm.kind, message=alarm.message)

    def note(self, step: int, event: str, message: str, **fields: str) -> None:
        log.info("step %d  %s: %s", step, event, message)
        self._folder.events.note(step, event, **fields or {"message": message})
        self.tracker.record({"step": step, event: message})

    def saved(self, step: int, best: int | None, *, needs_base: bool) -> None:
        if self.mirror and step:
            self.mirror.submit(step, best, self._folder.base_record().files if needs_base else None)

    def is_out_of_time(self, deadline: str | None, work_s: float, checkpoint_bytes: int) -> bool:
        """Whether `work_s` more, and the upload that must follow, would pass the deadline."""
        if deadline is None:
            return False
        upload_s = self.mirror.seconds_for(checkpoint_bytes) if self.mirror else 0.0
        return time.monotonic() + _SAFETY * (work_s + upload_s) + _SPARE_S > self.began + parse_duration(deadline)

    def finish_uploads(self) -> None:
        if self.mirror:
            self.mirror.wait()

    def try_to_finish_uploads(self) -> None:
        """When the run is ending for another reason, which must remain the one that is reported."""
        try:
            self.finish_uploads()
        except MirrorError as error:
            log.warning("The mirror is behind: %s", str(error).partition("\n")[0])
        except Interrupted:
            log.warning("There was no time to upload the last checkpoint to the mirror.")
