"""Makes a family's weights and linears, so that no family need know of ternary weights, factors or adapters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from shoestring.kernels.frozen import ggml, packed
from shoestring.kernels.optimizer.fp8 import FLOAT8
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.models.config import Dropouts, ModelConfig
from shoestring.nn.linear import Biased, DenseLinear, Linear, TransposedLinear
from shoestring.nn.lora import LoraLinear
from shoestring.nn.low_rank import FactoredLinear
from shoestring.nn.norms import Norm
from shoestring.nn.packed import PackedLinear, PackedLoraLinear
from shoestring.nn.ternary import BlendedLinear, GroupedLinear, Rounding, TernaryLinear
from shoestring.nn.weights import Packing, Role, Weight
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
EXPERTS = "experts"  # among the targets of LoRA, which leaves them out unless they are named
_FOUR_BIT_TYPES = ("Q4_K", "Q4_0")  # the first whose blocks divide the rows


@dataclass(frozen=True)
class LayerFactory:
    config: ModelConfig
    precision: str = "fp32"
    ramp: int = 0  # steps over which ternary rounding is blended in
    weight_bits: int = 32  # of matrices; embeddings have at least 16
    std: float = 0.02  # of their initial values
    prefix: str = ""  # of a teacher's names; its weights are frozen
    matrix_names: dict[str, None] = field(default_factory=dict)  # the last parts of those made so far

    def weight(
        self, name: str, shape: tuple[int, ...], role: Role, std: float = 0.0, *, is_head: bool, is_buffer: bool = False
    ) -> Weight:
        spec = Spec(self.prefix + name, shape)
        if self.weight_bits < 32 and len(shape) > 1:
            spec = replace(spec, dtype=FLOAT8 if self.weight_bits == 8 and role == "matrix" else torch.bfloat16)
        is_base = bool(self.config.lora) or self.config.is_packed
        is_new = bool(self.config.labels) and is_head
        return Weight(spec, role, std, frozen=bool(self.prefix) or is_buffer or (is_base and not is_new))

    def _weight(self, module: str, shape: tuple[int, ...], role: Role, std: float = 0.0) -> Weight:
        name = f"{module}.{'bias' if role == 'bias' else 'weight'}"
        return self.weight(name, shape, role, std, is_head=module.startswith(HEADS))

    @property
    def dropouts(self) -> Dropouts:
        return self.config.dropouts if self.config.applies_dropout else Dropouts()

    def table(self, name: str, rows: int) -> Weight:
        return self._weight(name, (rows, self.config.shape.width), "embedding", self.std)

    def vocabulary(self, name: str) -> Weight:
        """A table with a row for each token: the embedding, or the head's matrix."""
        return self.packed(self.table(name, self.config.shape.vocab))

    def packed(self, weight: Weight) -> Weight:
        """The weight as a packed base holds it."""
        if not (self.config.is_packed and weight.frozen):
            return weight
        rows, columns = weight.shape
        kind = self.config.ggml_types.get(weight.spec.name.removeprefix(self.prefix), packed.KIND)
        if self.config.base_bits == 4 and weight.role == "matrix":
            kind = next((name for name in _FOUR_BIT_TYPES if columns % ggml.block_size(name) == 0), kind)
        spec = Spec(weight.spec.name, (rows, packed.row_bytes(kind, columns)), torch.int8)
        return replace(weight, spec=spec, packing=Packing(kind, columns))

    def _is_adapted(self, module: str, name: str) -> bool:
        lora = self.config.lora
        if lora is None or (name not in lora.targets and (lora.targets or name == EXPERTS)):
            return False
        block = next(int(part) for part in module.split(".") if part.isdigit())
        return lora.layers is None or block >= self.config.shape.layers - lora.layers

    def norm(self, name: str, size: int, *, centred: bool = False) -> Norm:
        bias = self._weight(name, (size,), "bias") if centred else None
        return Norm(self._weight(name, (size,), "gain"), self.config.eps, bias)

    def dense(self, matrices: Sequence[Weight]) -> Linear:
        """Outside the blocks. In the gradient of logits, 8 bits would round most probabilities to zero."""
        if matrices[0].packing:
            return PackedLinear(matrices)
        return DenseLinear(matrices, ARITHMETICS[self.precision].fine)

    def output(self, table: Weight, bias: str | None = None) -> Linear:
        """A product outside the blocks. `bias` is the name of the module that has one."""
        arithmetic = ARITHMETICS[self.precision].fine
        linear = GroupedLinear([table], arithmetic) if self.config.fully_ternary else self.dense([table])
        return Biased(linear, [self._weight(bias, table.spec.shape[:1], "bias")]) if bias else linear

    def block_linear(self, matrices: Sequence[Weight], *, is_out_proj: bool = False) -> Linear:
        if matrices[0].packing:
            return PackedLinear(matrices)
        if self.config.factors:
            return FactoredLinear(matrices, self.config.factors, ARITHMETICS[self.precision].fine)
        if not self.config.ternary:
            return DenseLinear(matrices, ARITHMETICS[self.precision])
        rounding = Rounding(self.config.hadamard or 8, turned=is_out_proj and bool(self.config.hadamard))
        kind = GroupedLinear if self.config.fully_ternary else TernaryLinear
        ternary = kind(matrices, ARITHMETICS[self.precision], rounding)
        return BlendedLinear(ternary, self.ramp) if self.ramp else ternary

    def adapted(self, linear: Linear, module: str, matrices: Mapping[str, Weight]) -> Linear:
        """With adapters beside those of its matrices that LoRA targets. They are given by their short names."""
        self.matrix_names.update(dict.fromkeys(matrices))
        targets = [matrix for name, matrix in matrices.items() if self._is_adapted(module, name)]
        if not (self.config.lora and targets):
            return linear
        if isinstance(linear, PackedLinear):
            return PackedLoraLinear(linear, targets, self.config.lora)
        return LoraLinear(linear, targets, self.config.lora)

    def linear(
        self,
        module: str,
        inputs: int,
        outputs: Mapping[str, int],
        *,
        is_out_proj: bool = False,
        transposed: bool = False,
    ) -> Linear:
        # An out_proj is smaller, so that the residual stream starts at the same size whatever the depth.
        std = self.std / math.sqrt(2 * self.config.shape.layers) if is_out_proj else self.std
        transposed &= not (self.config.factors or self.config.is_packed)
        matrices = {}
        for name, size in outputs.items():
            shape = (inputs, size) if transposed else (size, inputs)
            matrices[name] = self.packed(self._weight(f"{module}.{name}", shape, "matrix", std))
        weights = list(matrices.values())
        linear: Linear
        if transposed:
            linear = TransposedLinear(weights, ARITHMETICS[self.precision])
        else:
            linear = self.block_linear(weights, is_out_proj=is_out_proj)
        linear = self.adapted(linear, module, matrices)
        if self.config.biased & outputs.keys():
            linear = Biased(linear, [self._weight(f"{module}.{name}", (n,), "bias") for name, n in outputs.items()])
        return linear
