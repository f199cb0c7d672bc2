"""Keeping a laptop awake, and at full speed, while a run lasts. A closed lid still sends it to sleep."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator

# From the Windows SDK.
_ES_CONTINUOUS = 0x80000000
_ES_SYSTEM_REQUIRED = 0x1
_PROCESS_POWER_THROTTLING = 4
_EXECUTION_SPEED = 0x1


def _control_throttling(controlled: int) -> None:
    """What is controlled is turned off. Windows otherwise moves a hidden window's work to the efficiency cores."""
    if sys.platform == "win32":
        state = (ctypes.c_uint32 * 3)(1, controlled, 0)  # the structure's version, what to control, and its value
        this_process = ctypes.c_void_p(-1)
        with contextlib.suppress(AttributeError):  # before Windows 8
            set_information = ctypes.windll.kernel32.SetProcessInformation
            set_information(this_process, _PROCESS_POWER_THROTTLING, state, ctypes.sizeof(state))


@contextlib.contextmanager
def staying_awake() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            set_state = ctypes.windll.kernel32.SetThreadExecutionState
            set_state(ctypes.c_uint32(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED))
            stack.callback(set_state, ctypes.c_uint32(_ES_CONTINUOUS))
            _control_throttling(_EXECUTION_SPEED)
            stack.callback(_control_throttling, 0)
        elif sys.platform == "darwin":  # it ends with this process, even after a kill
            caffeinate = stack.enter_context(subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]))
            stack.callback(caffeinate.terminate)
        yield
