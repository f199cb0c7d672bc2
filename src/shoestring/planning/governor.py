"""Watches real memory between steps, and changes the plan when the one in use no longer suits."""

import logging

from shoestring.errors import ShoestringError
from shoestring.kernels.buffers import POOL
from shoestring.planning.plan import Job, Plan
from shoestring.planning.planner import fastest_within, min_tensor_bytes
from shoestring.settings.units import format_size
from shoestring.system import machine

_SLACK = 4_000_000
_PATIENCE = 5  # steps of plenty before memory is taken back
log = logging.getLogger(__name__)


class Governor:
    """It keeps the micro-batch, so it changes no bit of the result."""

    def __init__(self, job: Job, plan: Plan, limit: int) -> None:
        self._job = job
        self._first = plan
        self._plan = plan
        self._limit = limit
        self._least = min_tensor_bytes(job, plan.micro_batch)
        self._plenty = 0  # steps with room to spare
        self._available = 0  # that was last planned for
        self._reported_overrun = 0
        POOL.take_overrun()  # what came before the plan does not count

    def _report_overrun(self) -> None:
        """The pool gives a tensor its memory even past the plan, as a failed step would be worse."""
        overrun = POOL.take_overrun()
        if overrun > _SLACK + self._reported_overrun:
            self._reported_overrun = overrun
            log.warning("Tensors took %s more than was planned. This is a fault of the planner.", format_size(overrun))

    def review(self) -> Plan | None:
        """A better plan for the memory that there is now, if the present one should give way."""
        if self._plan.on_device:
            return None
        self._report_overrun()
        resident = machine.resident_bytes()
        baseline_rss = resident - POOL.mapped + _SLACK
        spare = machine.spare_bytes()
        available = max(min(self._limit, spare) - baseline_rss, self._least)
        using, wanted = (sum(plan.pooled.values()) for plan in (self._plan, self._first))
        self._plenty = self._plenty + 1 if using < wanted and available >= min(wanted, 1.25 * using) else 0
        if (using <= available and self._plenty < _PATIENCE) or available == self._available:
            return None
        self._plenty = 0
        self._available = available
        POOL.set_limit(0)  # planning takes memory too
        candidate = fastest_within(self._job, max(int(0.95 * available), self._least), self._first.micro_batch)
        POOL.set_limit(self._plan.pool_bytes)
        POOL.take_overrun()
        assert candidate is not None
        plan = self._first if available >= wanted else candidate.plan(baseline_rss)
        if plan.pooled == self._plan.pooled:
            return None
        if using > available:
            cause = "The machine is short of memory" if spare < self._limit else "The process is near its budget"
            log.warning("%s: going on in %s, which is slower.", cause, format_size(plan.peak_bytes))
        else:
            log.info("Memory is free again: going on in %s.", format_size(plan.peak_bytes))
        self._plan = plan
        return plan

    def smaller(self) -> Plan:
        """After an out-of-memory error. The micro-batch shrinks only when nothing else can."""
        plan = self._plan
        job = self._job
        using = sum(plan.on_device.values()) or sum(plan.pooled.values())
        for micro_batch in (plan.micro_batch, -(-plan.micro_batch // 2)):
            if (available := max(int(0.75 * using), min_tensor_bytes(job, micro_batch))) < 0.99 * using:
                candidate = fastest_within(job, available, micro_batch)
                assert candidate is not None
                host_bytes = self._limit - plan.unpooled if plan.on_device else None
                self._first = self._plan = candidate._replace(host_bytes=host_bytes).plan(plan.unpooled)
                self._least = min_tensor_bytes(job, micro_batch)
                message = "Out of memory: taking the step again in %s, with a micro-batch of %d."
                log.warning(message, format_size(available), micro_batch)
                return self._plan
        raise ShoestringError("even the leanest plan ran out of memory.\nClose other programs, or add --device cpu.")
