"""Setting this process up for a run: its threads and its device."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import psutil
import torch

from shoestring.errors import InputError
from shoestring.kernels.buffers import POOL
from shoestring.kernels.device import CPU
from shoestring.kernels.library import is_native
from shoestring.planning import devices
from shoestring.planning.budget import affordable_threads
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings

if TYPE_CHECKING:
    from shoestring.distributed.process_group import ProcessGroup

log = logging.getLogger(__name__)


@contextlib.contextmanager
def computing(threads: int | None) -> Iterator[None]:
    """Use that many threads, and afterwards leave the process as it was found."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        POOL.set_limit(0)


def _threads_in_budget(settings: Settings, started: RunFolder | None) -> int | None:
    """None for all. A packed base needs no buffers for them, and a run that began with all keeps them."""
    threads = torch.get_num_threads()
    is_packed = settings.lora and settings.base_bits != 32
    if not settings.memory or is_packed or (started and started.record().threads == threads):
        return None
    if (affordable := affordable_threads(settings.memory)) >= threads:
        return None
    log.info("Using %d of the %d threads, as each takes memory. --threads sets that.", affordable, threads)
    return affordable


@contextlib.contextmanager
def executing(
    given: Settings, started: RunFolder | None, process_group: "ProcessGroup | None" = None
) -> Iterator[None]:
    """`started` is the run, if it is being continued."""
    settings = given.over(started.settings()) if started else given
    device = devices.choose(
        given.device,
        started.record().device if started else None,
        process_group.local if process_group else 0,
        None if given.device_memory else settings.memory,
    )
    if device == CPU and given.device_memory:
        raise InputError("--device-memory has no effect on the CPU.\nUse --memory, or leave it out.")
    if process_group and device.type == "mps":
        raise InputError("several processes cannot share Apple's GPU.\nAdd --device cpu, or start one process.")
    # torchrun gives each process one thread, whatever the machine has.
    share = max(1, (psutil.cpu_count(logical=False) or 1) // process_group.neighbours) if process_group else None
    on_device = devices.computing_on(device, settings.device_memory, compiles=bool(settings.compile))
    with computing(settings.threads or share or _threads_in_budget(settings, started)), on_device:
        if given.compile and is_native():
            raise InputError("--compile has no effect on the native CPU kernels.\nLeave it out; it is for a GPU.")
        yield
