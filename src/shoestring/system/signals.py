"""Turning signals into a clean stop."""

import _thread
import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from shoestring.errors import Interrupted

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # the last is what Windows sends as a console is closed
# Whoever sends SIGTERM sends SIGKILL soon after. Saving is given up at the first time, and tidying at the second.
_SAVING_S = 14.0
_TIDYING_S = 17.0


def _signal_main_thread(number: signal.Signals) -> None:
    if hasattr(signal, "pthread_kill"):  # only a real signal wakes a thread that waits for a lock
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        _thread.interrupt_main(number)


class TimedOut(BaseException):
    """Not an `Exception`, which the code that hangs may well catch."""


def _time_out(*_: object) -> None:
    raise TimedOut


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Only in the main thread. It leaves SIGALRM to the code that it watches."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    number = getattr(signal, "SIGUSR2", signal.SIGABRT)
    before = signal.signal(number, _time_out)
    timer = threading.Timer(seconds, _signal_main_thread, [number])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(number, before or signal.SIG_DFL)


class StopRequest:
    """Within `deferred`, a signal waits for the next `check`. A second Ctrl-C does not wait, nor SIGTERM for long."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.forced = False
        self._deferring = False
        self._terminated_at = math.inf
        self._timer = threading.Timer(_SAVING_S, _signal_main_thread, [signal.SIGTERM])
        self._timer.daemon = True

    def _receive(self, number: int, _frame: object) -> None:
        if number == signal.SIGTERM and self._terminated_at == math.inf:
            self._terminated_at = time.monotonic()
            self._timer.start()
        is_late = time.monotonic() >= self._terminated_at + _SAVING_S - 0.1
        was_forced = self.forced
        self.forced |= not self._deferring or number == self.number == signal.SIGINT or is_late
        self.number = self.number or number
        if self.forced and not (was_forced and number == signal.SIGTERM):
            raise Interrupted(self.number)

    def check(self) -> None:
        if self.number:
            raise Interrupted(self.number)

    def seconds_left(self, most: float = math.inf) -> float:
        """For tidying up."""
        return max(0.0, min(most, self._terminated_at + _TIDYING_S - time.monotonic()))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                    under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                    if not under_nohup:
                        stack.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
            stack.callback(self._timer.cancel)
            yield

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
