"""The memory that this process may use, in RAM and on its GPU, and the fastest way to fit a job in it."""

from dataclasses import dataclass, replace

from shoestring.errors import InputError
from shoestring.kernels.device import HERE
from shoestring.planning import devices
from shoestring.planning.budget import Budget, baseline_rss_bytes
from shoestring.planning.cost_model import STAGING_BYTES
from shoestring.planning.plan import Job
from shoestring.planning.planner import Candidate, fastest_within, min_tensor_bytes
from shoestring.settings.schema import Settings
from shoestring.settings.units import format_size


@dataclass(frozen=True)
class MemoryBudget:
    budget: Budget
    on_device: int | None  # for tensors; None on the CPU

    @classmethod
    def of(cls, settings: Settings, neighbours: int = 1) -> "MemoryBudget":
        """`neighbours` counts the processes that share this machine's free memory."""
        budget = Budget.of(settings.memory)
        if not budget.asked:
            budget = replace(budget, limit=budget.limit // neighbours)
        return cls(budget, None if HERE.is_cpu else devices.free_device_bytes(settings.device_memory))

    def baseline_rss(self, width: int, *, is_packed: bool = False) -> int:
        return baseline_rss_bytes(width, is_packed=is_packed) + devices.RUNTIME_BYTES * (self.on_device is not None)

    def fastest(self, job: Job, baseline_rss: int, micro_batch: int | None) -> Candidate | None:
        if self.on_device is None:
            return fastest_within(job, self.budget.limit - baseline_rss, micro_batch)
        found = fastest_within(job, self.on_device, micro_batch)
        host_bytes = self.budget.limit - baseline_rss
        return found._replace(host_bytes=host_bytes) if found and host_bytes >= STAGING_BYTES else None

    def holds(self, job: Job, baseline_rss: int, micro_batch: int | None) -> bool:
        return min_tensor_bytes(job, micro_batch) <= (
            self.budget.limit - baseline_rss if self.on_device is None else self.on_device
        )

    def refusal(
        self, job: Job, baseline_rss: int, micro_batch: int | None, remedy: str, preparing: int = 0
    ) -> InputError:
        least = min_tensor_bytes(job, micro_batch)
        if self.on_device is not None and least > self.on_device:
            return InputError(
                f"this needs {format_size(least)} for tensors on the GPU, which has room for "
                f"{format_size(self.on_device)}.\nRaise --device-memory, add --device cpu, or {remedy}."
            )
        if self.on_device is not None:
            remedy = f"add --device cpu, which needs far less, or {remedy}"
        return self.budget.refusal(
            max(preparing, baseline_rss + (least if self.on_device is None else STAGING_BYTES)), remedy
        )
