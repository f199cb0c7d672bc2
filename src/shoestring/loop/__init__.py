"""What looks after `train`, for your own PyTorch loop. `__all__` is public."""

from shoestring.loop.checkpointer import Checkpointer
from shoestring.loop.hooks import GradientCompression
from shoestring.loop.measuring import Benchmark, MemoryGuard, autotune, benchmark
from shoestring.loop.sampling import Sampler, split
from shoestring.loop.tools import CleanStop, probe
from shoestring.monitoring.watchdog import Alarm, Watchdog

__all__ = [
    "Alarm",
    "Benchmark",
    "Checkpointer",
    "CleanStop",
    "GradientCompression",
    "MemoryGuard",
    "Sampler",
    "Watchdog",
    "autotune",
    "benchmark",
    "probe",
    "split",
]
