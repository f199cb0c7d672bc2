"""Products with a matrix that has a few entries in each row, at fixed places.

Shapes: T = tokens, C = tokens of a chunk, K = inputs, N = outputs, M = entries of a row, E = all entries.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty

_CHUNK = 2**18  # values on the longer side, so that a chunk stays in the cache


def entries_per_row(inputs: int, share: float) -> int:
    return max(1, round(share * inputs)) if share else 0


def draw_places(outputs: int, inputs: int, count: int, seed: int) -> Tensor:
    """[N, M] columns: one in each of M even stretches of a row. Stored runs depend on these values."""
    edges = np.arange(count + 1, dtype=np.uint64) * np.uint64(inputs) // np.uint64(count)
    bits = np.random.PCG64(seed).random_raw((outputs, count))
    return torch.from_numpy((edges[:-1] + bits % np.diff(edges)).astype(np.int32))


class ByColumn(NamedTuple):
    order_E: Tensor
    rows_E: Tensor
    starts_K: Tensor


def by_column(places_NM: Tensor, inputs: int) -> ByColumn:
    columns_E, order_E = places_NM.view(-1).sort(stable=True)
    starts_K = torch.searchsorted(columns_E, torch.arange(inputs, dtype=torch.int32, device=columns_E.device))
    return ByColumn(order_E.int(), (order_E // places_NM.shape[1]).int(), starts_K.int())


def work_bytes(tokens: int, outputs: int, inputs: int, count: int) -> int:
    longer = max(outputs, inputs)
    return 12 * longer * min(tokens, max(64, _CHUNK // longer)) + 40 * outputs * count


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = max(64, _CHUNK // max(tensor.shape[1] for tensor in tensors))
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _turned(x: Tensor) -> Tensor:
    return empty(*x.T.shape).copy_(x.T)


def add_product(x_TK: Tensor, places_NM: Tensor, values_NM: Tensor, y_TN: Tensor) -> None:
    # With tokens last, an output is a weighted sum of a few rows, which is what an embedding bag computes.
    for x_CK, y_CN in _chunks(x_TK, y_TN):
        y_CN.add_(functional.embedding_bag(places_NM, _turned(x_CK), mode="sum", per_sample_weights=values_NM).T)


def add_gradients(
    x_TK: Tensor, places_NM: Tensor, columns: ByColumn, values_NM: Tensor, dy_TN: Tensor, dx_TK: Tensor
) -> Tensor:
    """Add to the input's gradient, and return that of the values."""
    (outputs, count) = places_NM.shape
    values_E = values_NM.reshape(-1)[columns.order_E]
    rows_N = torch.arange(outputs, dtype=torch.int32, device=places_NM.device)
    bags = places_NM.view(-1), rows_N * count, rows_N.repeat_interleave(count)
    dvalues_E = torch.zeros_like(values_E)
    for x_CK, dy_CN, dx_CK in _chunks(x_TK, dy_TN, dx_TK):
        dy_NC = _turned(dy_CN)
        dx_KC = functional.embedding_bag(
            columns.rows_E, dy_NC, columns.starts_K, mode="sum", per_sample_weights=values_E
        )
        dx_CK.add_(dx_KC.T)
        dvalues_E.add_(torch.ops.aten._embedding_bag_per_sample_weights_backward(dy_NC, _turned(x_CK), *bags, 0))
    return dvalues_E.view(outputs, count)
