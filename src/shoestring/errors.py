"""The errors that Shoestring raises on purpose. Each message gives the cause and the fix."""

import signal


class ShoestringError(Exception):
    """A failure that needs no traceback to be understood."""

    exit_code = 1


class InputError(ShoestringError):
    """Bad data or settings. Nothing was lost."""

    exit_code = 2


class DiskError(ShoestringError):
    """The disk is full or failed. The last checkpoint is intact, and the run can be resumed."""

    exit_code = 75


class MirrorError(ShoestringError):
    """The last checkpoint is saved here, but did not reach the mirror. The same command uploads it."""

    exit_code = 75


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work. Like Ctrl-C, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number
