"""A rule applied to one weight as it is stored: in parts, with state in 32 or 8 bits and values in 32, 16 or 8."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoestring.kernels.library import is_native
from shoestring.kernels.optimizer import state_8bit
from shoestring.kernels.optimizer.fp8 import FLOAT8, decode_int4, round_into, widened
from shoestring.kernels.products.arithmetic import FLOAT, Arithmetic
from shoestring.optim.low_rank import APOLLO_MINI, Apollo, GaLore, GaLoreMini
from shoestring.optim.rule import Rule, Sides, Slot, Update
from shoestring.optim.rules import AdamMini, AdamW, Muon
from shoestring.randomness import derive_seed
from shoestring.settings.run_config import OptimizerConfig
from shoestring.store.tensor_files import Spec
from shoestring.system.uncached import ALIGNMENT


def rule_for(optimizer_config: OptimizerConfig, role: str, arithmetic: Arithmetic) -> Rule:
    rule = _named_rule(optimizer_config, role, arithmetic)
    return rule if optimizer_config.momentum is None else rule.with_momentum(optimizer_config.momentum)


def _named_rule(optimizer_config: OptimizerConfig, role: str, arithmetic: Arithmetic) -> Rule:
    """Gains and biases always take AdamW. So do embedding and head, except under Adam-mini.

    Muon's normalised matrices are too small for float16.
    """
    name = optimizer_config.optimizer
    rank = optimizer_config.rank or 1
    if name == "adam-mini" and role in ("matrix", "embedding"):
        return AdamMini()
    rules = {
        "muon": Muon(arithmetic=FLOAT if arithmetic.dtype == torch.float16 else arithmetic.fine),
        "galore": GaLore(rank=rank),
        "galore-mini": GaLoreMini(rank=rank, error_feedback=optimizer_config.error_feedback),
        "apollo": Apollo(rank=rank),
        "apollo-mini": APOLLO_MINI,
    }
    return rules.get(name, AdamW()) if role == "matrix" else AdamW()


class ParamUpdater:
    def __init__(self, rule: Rule, spec: Spec, state_bits: int) -> None:
        self.rule = rule
        self.spec = spec
        self.parts: Sequence[range] = [spec.rows] if rule.is_whole else spec.tiles
        self.slots = slots = rule.slots(spec.shape)
        self._coded = [
            state_bits == 8 and bool(slot.code) and math.prod(slot.shape) >= state_8bit.GROUP for slot in slots
        ]
        self.state = [self._stored(*each) for each in zip(slots, self._slots(0), self._coded, strict=True)]

    def _sides(self, part: int) -> Sides:
        return len(self.parts[part]), *self.spec.shape[1:]

    def _slots(self, part: int) -> list[Slot]:
        return self.rule.slots(self._sides(part))

    def _stored(self, whole: Slot, first: Slot, is_coded: bool) -> Spec:
        """Coded state has a row of bytes for each part."""
        if not is_coded:
            return Spec(f"{self.spec.name}@{whole.name}", whole.shape)
        size = state_8bit.coded_bytes(math.prod(first.shape))
        size += -size % ALIGNMENT * (len(self.parts) > 1)  # so that each row can be moved by direct I/O
        return Spec(f"{self.spec.name}@{whole.name}", (len(self.parts), size), torch.int8)

    def state_rows(self, part: int) -> list[tuple[Spec, range]]:
        rows = []
        for spec, is_coded in zip(self.state, self._coded, strict=True):
            if is_coded:
                rows.append((spec, range(part, part + 1)))
            else:
                rows.append((spec, spec.rows if self.rule.is_whole else self.parts[part]))
        return rows

    @property
    def read_bytes(self) -> int:
        """Of weight, gradient and state, for one part."""
        return 2 * len(self.parts[0]) * self.spec.row_bytes + sum(len(r) * s.row_bytes for s, r in self.state_rows(0))

    @property
    def work_bytes(self) -> int:
        sizes = [
            4 * math.prod(slot.shape) for slot, is_coded in zip(self._slots(0), self._coded, strict=True) if is_coded
        ]
        decoded = sum(sizes) * (not self.rule.is_fused) if is_native() else sum(sizes) + 2 * max(sizes, default=0)
        wide = 8 * math.prod(self._sides(0)) * (self.spec.dtype != torch.float32)
        return self.rule.work_bytes(self._sides(0)) + decoded + wide

    def apply(self, part: int, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        """Each tensor is that part's, as it is stored. The gradient may be overwritten."""
        values = widened(weight)
        floats = list(state)
        slots = [] if self.rule.is_fused else [(i, slot) for i, slot in enumerate(self._slots(part)) if self._coded[i]]
        for index, slot in slots:
            floats[index] = state_8bit.decode(state[index], slot.shape, signed=slot.code == "signed")
        update = replace(update, seed=derive_seed(update.seed, self.spec.name))
        gradient = decode_int4(gradient, weight.shape[1]) if weight.dtype == FLOAT8 else widened(gradient)
        self.rule.apply(values, gradient, floats, update)
        for index, slot in slots:
            state_8bit.encode(floats[index], state[index], signed=slot.code == "signed")
        if values is not weight:
            round_into(weight, values, derive_seed(update.seed, "rounding", update.count, part))
