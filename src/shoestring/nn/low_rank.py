"""Matrices held and trained as U diag(S) V, perhaps plus a sparse part (SLTrain, Han et al. 2024).

Shapes: T = tokens, K = inputs, N = outputs, R = rank, M = sparse entries of a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import here
from shoestring.kernels.products import sparse
from shoestring.kernels.products.arithmetic import Arithmetic
from shoestring.nn.linear import DenseLinear, Linear, LinearBytes, SavedInput
from shoestring.nn.weights import Weight, WeightCache
from shoestring.randomness import derive_seed
from shoestring.settings.growth.model_shape import Factors
from shoestring.store.tensor_files import Spec


def initial_scales(outputs: int, inputs: int, rank: int, std: float) -> tuple[float, float, float]:
    """U's and V's for directions of unit length, and the S with which their product has entries of that spread."""
    return outputs**-0.5, std * (outputs * inputs / rank) ** 0.5, inputs**-0.5


@dataclass(frozen=True)
class Factored:
    """The weights that stand for one matrix, which is itself never stored."""

    matrix: Weight
    u: Weight
    s: Weight
    v: Weight
    sparse: Weight | None
    seed: int

    @classmethod
    def of(cls, matrix: Weight, factors: Factors) -> "Factored":
        (outputs, inputs) = matrix.spec.shape
        module = matrix.spec.name.removesuffix(".weight")
        rank = factors.rank_of(matrix.spec.name, matrix.spec.shape)
        u_std, size, v_std = initial_scales(outputs, inputs, rank, matrix.std)
        count = sparse.entries_per_row(inputs, factors.sparse)
        return cls(
            matrix,
            replace(matrix, spec=Spec(f"{module}.U", (outputs, rank), matrix.spec.dtype), std=u_std),
            Weight(Spec(f"{module}.S", (rank,)), "gain", start=size),
            replace(matrix, spec=Spec(f"{module}.V", (rank, inputs), matrix.spec.dtype), std=v_std),
            Weight(Spec(f"{module}.sparse", (outputs, count)), "sparse") if count else None,
            # Alike in every block, so that a block may move when the model is deepened.
            derive_seed(factors.seed, "sparse", *module.split(".")[-2:]),
        )

    @property
    def triple(self) -> tuple[Weight, Weight, Weight]:
        return self.u, self.s, self.v

    def places(self) -> Tensor:
        assert self.sparse
        outputs, count = self.sparse.spec.shape
        return sparse.draw_places(outputs, self.matrix.spec.shape[1], count, self.seed)


class FactoredLinear(Linear):
    """The V's are one joined product. Its narrow result is made again for the backward pass, rather than kept."""

    def __init__(self, matrices: Sequence[Weight], factors: Factors, arithmetic: Arithmetic) -> None:
        super().__init__(matrices)
        self.factored = [Factored.of(matrix, factors) for matrix in matrices]
        self._down = DenseLinear([each.v for each in self.factored], arithmetic)
        self._ups = [DenseLinear([each.u], arithmetic) for each in self.factored]
        wide, narrow = ([columns for _, columns in linear.columns()] for linear in (self, self._down))
        self._each = list(zip(self.factored, self._ups, narrow, wide, strict=True))
        self.weights = (*self._down.weights, *(w for each in self.factored for w in (each.s, each.u, each.sparse) if w))

    def _sparse_shapes(self) -> list[tuple[int, ...]]:
        return [each.sparse.spec.shape for each in self.factored if each.sparse]

    def flops(self, tokens: int) -> int:
        entries = sum(rows * count for rows, count in self._sparse_shapes())
        slowed = 10 * tokens * entries  # a sparse product runs at about a fifth of a dense one's rate
        return sum(linear.flops(tokens) for linear in (self._down, *self._ups)) + slowed

    def memory(self, tokens: int) -> LinearBytes:
        parts = [linear.memory(tokens) for linear in (self._down, *self._ups)]
        shapes = self._sparse_shapes()
        scratch = max((sparse.work_bytes(rows, self.inputs, count) for rows, count in shapes), default=0)
        work = 16 * tokens * self._down.outputs + max(part.work for part in parts)
        places = sum(4 * rows * count for rows, count in shapes)
        cached = sum(part.cached for part in parts)
        return LinearBytes(4 * tokens * self.inputs, work + scratch, 0, places, cached, 6 * places)

    def prepare(self, x_TK: Tensor) -> SavedInput:
        return (x_TK,)

    def _scales(self, weight_cache: WeightCache) -> Tensor:
        return torch.cat([weight_cache.value(each.s, each.s.spec.rows) for each in self.factored])

    @staticmethod
    def _places(each: Factored, weight_cache: WeightCache) -> Tensor:
        return weight_cache.derived((each, "places"), lambda: here(each.places()))

    def forward(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor | None = None) -> Tensor:
        h_TR = self._down.forward(saved, weight_cache).mul_(self._scales(weight_cache))
        y_TN = empty(len(saved[0]), self.outputs)
        for each, up, narrow, wide in self._each:
            up.forward_into(
                (h_TR[:, narrow],), weight_cache, y_TN[:, wide], None if onto_TN is None else onto_TN[:, wide]
            )
            for rows in each.sparse.spec.tiles if each.sparse else ():
                assert each.sparse
                span = slice(rows.start, rows.stop)
                values_NM = weight_cache.value(each.sparse, rows)
                sparse.add_product(saved[0], self._places(each, weight_cache)[span], values_NM, y_TN[:, wide][:, span])
        return y_TN

    def forward_onto(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor) -> Tensor:
        return self.forward(saved, weight_cache, onto_TN)

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        h_TR = self._down.forward(saved, weight_cache)
        s_R = self._scales(weight_cache)
        g_TR = torch.mul(h_TR, s_R, out=empty(*h_TR.shape))  # each part gives way to its gradient
        for _, up, narrow, wide in self._each:
            g_TR[:, narrow] = up.backward((g_TR[:, narrow],), dy_TN[:, wide], weight_cache)
        ds_R = h_TR.mul_(g_TR).sum(0)
        dx_TK = self._down.backward(saved, g_TR.mul_(s_R), weight_cache)
        for each, _, narrow, wide in self._each:
            weight_cache.add_gradient(each.s, ds_R[narrow])
            if each.sparse:
                self._sparse_gradients(each, each.sparse, saved[0], dy_TN[:, wide], dx_TK, weight_cache)
        return dx_TK

    def _sparse_gradients(
        self, each: Factored, values: Weight, x_TK: Tensor, dy_TN: Tensor, dx_TK: Tensor, weight_cache: WeightCache
    ) -> None:
        for rows in values.spec.tiles:
            places_NM = self._places(each, weight_cache)[rows.start : rows.stop]
            part_TN = dy_TN[:, rows.start : rows.stop]
            dvalues_NM = sparse.add_gradients(x_TK, places_NM, weight_cache.value(values, rows), part_TN, dx_TK)
            with weight_cache.gradient(values, rows) as (total, begun):
                (total.add_ if begun else total.copy_)(dvalues_NM)
