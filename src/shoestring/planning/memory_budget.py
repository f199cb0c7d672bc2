"""The memory that this process may use, in RAM and on its GPU, and the fastest way to fit a job in it."""

from dataclasses import dataclass, replace

from shoestring.errors import InputError
from shoestring.kernels.device import HERE
from shoestring.planning import devices
from shoestring.planning.budget import Budget, floor_bytes
from shoestring.planning.cost_model import STAGING_BYTES
from shoestring.planning.plan import Job
from shoestring.planning.planner import Candidate, fastest_within, least_room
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
        return cls(budget, None if HERE.is_cpu else devices.room(settings.device_memory))

    def floor(self, width: int, *, is_packed: bool = False) -> int:
        return floor_bytes(width, is_packed=is_packed) + devices.RUNTIME_BYTES * (self.on_device is not None)

    def fastest(self, job: Job, floor: int, micro_batch: int | None) -> Candidate | None:
        if self.on_device is None:
            return fastest_within(job, self.budget.limit - floor, micro_batch)
        found = fastest_within(job, self.on_device, micro_batch)
        host_room = self.budget.limit - floor
        return found._replace(host_room=host_room) if found and host_room >= STAGING_BYTES else None

    def holds(self, job: Job, floor: int, micro_batch: int | None) -> bool:
        return least_room(job, micro_batch) <= (self.budget.limit - floor if self.on_device is None else self.on_device)

    def refusal(self, job: Job, floor: int, micro_batch: int | None, remedy: str, preparing: int = 0) -> InputError:
        least = least_room(job, micro_batch)
        if self.on_device is not None and least > self.on_device:
            return InputError(
                f"this needs {format_size(least)} for tensors on the GPU, which has room for "
                f"{format_size(self.on_device)}.\nRaise --device-memory, add --device cpu, or {remedy}."
            )
        if self.on_device is not None:
            remedy = f"add --device cpu, which needs far less, or {remedy}"
        return self.budget.refusal(max(preparing, floor + (least if self.on_device is None else STAGING_BYTES)), remedy)

    def fit(self, job: Job, floor: int, micro_batch: int | None, remedy: str) -> Candidate:
        if (candidate := self.fastest(job, floor, micro_batch)) is None:
            raise self.refusal(job, floor, micro_batch, remedy)
        return candidate
