"""Turning signals into a clean stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from shoestring.errors import Interrupted

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


class StopRequest:
    """Within `deferred`, a signal waits for the next `check`. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.forced = False
        self._deferring = False

    def _receive(self, number: int, _frame: object) -> None:
        self.forced = not self._deferring or number == self.number == signal.SIGINT
        self.number = self.number or number
        if self.forced:
            raise Interrupted(number)

    def check(self) -> None:
        if self.number:
            raise Interrupted(self.number)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                    under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                    if not under_nohup:
                        stack.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
            yield

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
