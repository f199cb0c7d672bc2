"""What this process uses, and what the machine has left."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

RESERVE = 100_000_000  # bytes left to the rest of the machine

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# The limit, the usage, and the statistic of what could be reclaimed: cgroup v2, then v1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    if sys.platform == "linux":  # getrusage would count the parent's memory before exec
        return 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _container_limits(membership: Path, root: Path) -> Iterator[tuple[int, int]]:
    """Each memory limit of this process's control group and its parents, and how much of it is used."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_FILES:
            limit, usage, reclaimable = _CGROUP_FILES[controller]
            own = Path(group.lstrip("/"))
            for folder in (root / controller / part for part in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # not visible from here, or "max"
                    stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                    used = int((folder / usage).read_text()) - int(stats.get(reclaimable, 0))
                    yield int((folder / limit).read_text()), used


def container_free_bytes(membership: Path = _MEMBERSHIP, root: Path = _CGROUPS) -> int | None:
    """Bytes left under the tightest limit."""
    return min((limit - used for limit, used in _container_limits(membership, root)), default=None)


def container_limit(membership: Path = _MEMBERSHIP, root: Path = _CGROUPS) -> int | None:
    limits = (limit for limit, _ in _container_limits(membership, root))
    return min((limit for limit in limits if limit < psutil.virtual_memory().total), default=None)


def free_bytes() -> int:
    """What more this process could take without swapping or being killed."""
    available = psutil.virtual_memory().available
    room = container_free_bytes()
    return available if room is None else min(available, room)


def spare_bytes() -> int:
    """The most that this process could grow to, leaving some to others."""
    return resident_bytes() + free_bytes() - RESERVE


def default_budget() -> int:
    free = free_bytes()
    return resident_bytes() + min(int(0.9 * free), max(free - 3 * RESERVE // 2, free // 2))


def is_in_ram(path: Path) -> bool:
    """Whether files under this path are held in memory."""
    if sys.platform == "win32":
        return False
    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in ("tmpfs", "ramfs")
