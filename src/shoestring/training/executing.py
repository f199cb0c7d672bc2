"""Setting this process up for a run: its threads and its device."""

import contextlib
from collections.abc import Iterator

import psutil

from shoestring.engine import devices, machine
from shoestring.engine.team import Team
from shoestring.errors import InputError
from shoestring.kernels.device import CPU
from shoestring.kernels.library import is_native
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings


@contextlib.contextmanager
def executing(given: Settings, started: RunFolder | None, team: Team | None = None) -> Iterator[None]:
    """`started` is the run, if it is being continued."""
    settings = given.over(started.settings()) if started else given
    device = devices.choose(
        given.device, started.record().get("device", "cpu") if started else None, team.local if team else 0
    )
    if device == CPU and given.device_memory:
        raise InputError("--device-memory has no effect on the CPU.\nUse --memory, or leave it out.")
    if team and device.type == "mps":
        raise InputError("several processes cannot share Apple's GPU.\nAdd --device cpu, or start one process.")
    # torchrun gives each process one thread, whatever the machine has.
    share = max(1, (psutil.cpu_count(logical=False) or 1) // team.neighbours) if team else None
    on_device = devices.computing_on(device, settings.device_memory, compiles=bool(settings.compile))
    with machine.computing(settings.threads or share), on_device:
        if given.compile and is_native():
            raise InputError("--compile has no effect on the native CPU kernels.\nLeave it out; it is for a GPU.")
        yield
