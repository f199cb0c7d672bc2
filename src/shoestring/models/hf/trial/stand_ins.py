"""Made-up weights of a model's real sizes, which take neither memory nor time.

Shapes: T = tokens, K = a matrix's inputs, N = its outputs.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shoestring.kernels.device import here
from shoestring.models.hf.skeleton import Skeleton
from shoestring.nn.linear import DenseLinear, Linear, SavedInput
from shoestring.nn.weights import Weight, WeightCache
from shoestring.randomness import derive_seed
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec

_DRAWN = 1009  # values, which a larger weight repeats
_KEPT = 2**14  # a weight with more values is made anew at each use


def _drawn(name: str, count: int) -> Tensor:
    values = torch.randn(_DRAWN, generator=torch.Generator().manual_seed(derive_seed(name)))
    return here(values.repeat(-(-count // _DRAWN))[:count])


class StandIns:
    """Each output of a matrix is the sum of two of its inputs, with weights."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._described = skeleton.described
        self._parameters: dict[str, Tensor] = {}

    @property
    def were_changed(self) -> bool:
        return any(value._version for value in self._parameters.values())

    def parameter(self, name: str) -> Tensor:
        if name in self._parameters:
            return self._parameters[name]
        shape = self._described[name].shape
        value = _drawn(name, math.prod(shape)).view(shape)
        if len(shape) > 1:
            value = value * shape[-1] ** -0.5
        else:
            value = 0.3 * value if "bias" in name else 0.8 + 0.2 * value.tanh()
        if value.numel() <= _KEPT:
            self._parameters[name] = value
        return value

    def linear(self, name: str, x_TK: Tensor) -> Tensor:
        outputs, inputs = self._described[name].shape
        first, second = (_drawn(name, 2 * outputs) * 0.7).chunk(2)
        places_N = here(torch.arange(outputs)) + derive_seed(name) % inputs
        return x_TK[:, places_N % inputs] * first + x_TK[:, (7 * places_N + 3) % inputs] * second

    def lookup(self, name: str, ids_T: Tensor) -> Tensor:
        return 0.5 * torch.sin((here(ids_T)[:, None] + 1) * _drawn(name, self._described[name].shape[1]))


class _StandInLinear(DenseLinear):
    def __init__(self, weights: Sequence[Weight], values: StandIns) -> None:
        super().__init__(weights)
        self._values = values

    def forward(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor | None = None) -> Tensor:
        y_TN = torch.cat([self._values.linear(matrix.spec.name, saved[0]) for matrix in self.matrices], dim=1)
        return y_TN if onto_TN is None else y_TN + onto_TN


class StandInParts(WeightCache):
    """The same weights, for a stage of our own: both what it is made of, and the cache that it reads."""

    def __init__(self, skeleton: Skeleton, values: StandIns) -> None:
        super().__init__(Store())
        self._described = skeleton.described
        self._stand_ins = values

    def weight(self, name: str) -> Weight:
        rows, *others = self._described[name].shape
        return Weight(Spec(name, (rows, math.prod(others)) if others else (rows,)), "matrix", frozen=True)

    def joined(self, names: Sequence[str]) -> Linear:
        (kind,) = {self._described[name].kind for name in names}
        weights = [self.weight(name) for name in names]
        return DenseLinear(weights) if kind == "whole" else _StandInLinear(weights, self._stand_ins)

    def stored(self, weight: Weight, rows: range) -> Tensor:
        return self._stand_ins.parameter(weight.spec.name).view(weight.shape)[rows.start : rows.stop]
