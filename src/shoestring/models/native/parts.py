"""Makes a family's weights and linears, so that no family need know of ternary weights, factors or adapters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from shoestring.kernels.arithmetic import ARITHMETICS
from shoestring.models.config import ModelConfig
from shoestring.nn.linear import Biased, DenseLinear, Linear, TransposedLinear
from shoestring.nn.lora import LoraLinear
from shoestring.nn.low_rank import FactoredLinear
from shoestring.nn.norms import Norm
from shoestring.nn.ternary import BlendedLinear, GroupedLinear, Rounding, TernaryLinear
from shoestring.nn.weights import Weight
from shoestring.store.tensor_files import Spec

HEADS = (
    "cls.",
    "lm_head",
    "bert.pooler.",
    "roberta.pooler.",
    "pooler.",
    "classifier",
    "score",
)  # how their names begin


@dataclass(frozen=True)
class Parts:
    config: ModelConfig
    precision: str = "fp32"
    ramp: int = 0  # steps over which ternary rounding is blended in
    weight_bits: int = 32  # of matrices and embeddings
    std: float = 0.02  # of their initial values
    prefix: str = ""  # of a teacher's names; its weights are frozen
    matrix_names: dict[str, None] = field(default_factory=dict)  # the last parts of those made so far

    def _weight(
        self, name: str, shape: tuple[int, ...], role: Literal["matrix", "embedding", "gain", "bias"], std: float = 0.0
    ) -> Weight:
        spec = Spec(f"{self.prefix}{name}.{'bias' if role == 'bias' else 'weight'}", shape)
        if self.weight_bits == 16 and len(shape) > 1:
            spec = replace(spec, dtype=torch.bfloat16)
        is_new = self.config.objective == "classify" and name.startswith(HEADS)
        return Weight(spec, role, std, frozen=bool(self.prefix or (self.config.lora and not is_new)))

    def table(self, name: str, rows: int) -> Weight:
        return self._weight(name, (rows, self.config.shape.width), "embedding", self.std)

    def norm(self, name: str, size: int, *, centred: bool = False) -> Norm:
        bias = self._weight(name, (size,), "bias") if centred else None
        return Norm(self._weight(name, (size,), "gain"), self.config.eps, bias)

    def dense(self, matrices: Sequence[Weight]) -> Linear:
        """Outside the blocks. In the gradient of logits, 8 bits would round most probabilities to zero."""
        return DenseLinear(matrices, ARITHMETICS[self.precision].fine)

    def output(self, table: Weight, bias: str | None = None) -> Linear:
        """A product outside the blocks. `bias` is the name of the module that has one."""
        arithmetic = ARITHMETICS[self.precision].fine
        linear = GroupedLinear([table], arithmetic) if self.config.fully_ternary else self.dense([table])
        return Biased(linear, [self._weight(bias, table.spec.shape[:1], "bias")]) if bias else linear

    def block_linear(self, matrices: Sequence[Weight], *, is_out_proj: bool = False) -> Linear:
        if self.config.factors:
            return FactoredLinear(matrices, self.config.factors, ARITHMETICS[self.precision].fine)
        if not self.config.ternary:
            return DenseLinear(matrices, ARITHMETICS[self.precision])
        rounding = Rounding(self.config.hadamard or 8, turned=is_out_proj and bool(self.config.hadamard))
        kind = GroupedLinear if self.config.fully_ternary else TernaryLinear
        ternary = kind(matrices, ARITHMETICS[self.precision], rounding)
        return BlendedLinear(ternary, self.ramp) if self.ramp else ternary

    def linear(
        self,
        module: str,
        inputs: int,
        outputs: Mapping[str, int],
        *,
        is_out_proj: bool = False,
        transposed: bool = False,
    ) -> Linear:
        # A closing one is smaller, so that the residual stream starts at the same size whatever the depth.
        std, lora = self.std / math.sqrt(2 * self.config.shape.layers) if is_out_proj else self.std, self.config.lora
        transposed &= not self.config.factors
        matrices = {
            name: self._weight(f"{module}.{name}", (inputs, size) if transposed else (size, inputs), "matrix", std)
            for name, size in outputs.items()
        }
        self.matrix_names.update(dict.fromkeys(matrices))
        weights = [*matrices.values()]
        linear = (
            TransposedLinear(weights, ARITHMETICS[self.precision])
            if transposed
            else self.block_linear(weights, is_out_proj=is_out_proj)
        )
        if lora and (targets := [matrix for name, matrix in matrices.items() if name in (lora.targets or matrices)]):
            linear = LoraLinear(linear, targets, lora)
        if self.config.biased & outputs.keys():
            linear = Biased(linear, [self._weight(f"{module}.{name}", (n,), "bias") for name, n in outputs.items()])
        return linear
