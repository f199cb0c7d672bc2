"""A low-rank layer that owns its parameters, for users' own models.

Shapes: T = tokens, K = inputs, N = outputs, M = sparse entries of a row.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shoestring.growth.factors import Triple
from shoestring.kernels.products import sparse as sparse_kernels
from shoestring.nn.low_rank import initial_scales


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TK: Tensor, values_NM: Tensor, places_NM: Tensor) -> Tensor:
        x_TK = x_TK.contiguous()
        ctx.save_for_backward(x_TK, values_NM, places_NM)
        sparse_kernels.add_product(x_TK, places_NM, values_NM, y_TN := x_TK.new_zeros(len(x_TK), len(values_NM)))
        return y_TN

    @staticmethod
    def backward(ctx: Any, dy_TN: Tensor) -> tuple[Tensor, Tensor, None]:
        x_TK, values_NM, places_NM = ctx.saved_tensors
        dx_TK = torch.zeros_like(x_TK)
        return dx_TK, sparse_kernels.add_gradients(x_TK, places_NM, values_NM, dy_TN.contiguous(), dx_TK), None


class LowRankLinear(nn.Module):
    """`nn.Linear` with the weight `U diag(S) V`, plus a share `sparse` of entries at places drawn from `seed`."""

    places: Tensor | None

    def __init__(
        self, in_features: int, out_features: int, rank: int, *, bias: bool = True, sparse: float = 0.0, seed: int = 0
    ) -> None:
        super().__init__()
        if not 0 < rank <= min(in_features, out_features):
            raise ValueError(f"rank must be from 1 to {min(in_features, out_features)}, not {rank}")
        if not 0 <= sparse <= 0.5:
            raise ValueError(f"sparse must be from 0 to 0.5, not {sparse}")
        self.in_features = in_features
        self.out_features = out_features
        u_std, size, v_std = initial_scales(out_features, in_features, rank, (3 * in_features) ** -0.5)  # nn.Linear's
        self.U = nn.Parameter(u_std * torch.randn(out_features, rank))
        self.S = nn.Parameter(torch.full((rank,), size))
        self.V = nn.Parameter(v_std * torch.randn(rank, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None
        count = sparse_kernels.entries_per_row(in_features, sparse)
        self.sparse = nn.Parameter(torch.zeros(out_features, count)) if count else None
        places = sparse_kernels.draw_places(out_features, in_features, count, seed) if count else None
        self.register_buffer("places", places)

    @property
    def rank(self) -> int:
        return len(self.S)

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(functional.linear(x, self.V) * self.S, self.U, self.bias)
        if self.sparse is None:
            return y
        part: Tensor = _SparseProduct.apply(x.reshape(-1, x.shape[-1]).float(), self.sparse.float(), self.places)
        return y + part.view(y.shape).to(y.dtype)

    def dense(self) -> Tensor:
        """The weight, multiplied out."""
        weight = Triple(self.U, self.S, self.V).dense()
        if self.sparse is None or self.places is None:
            return weight
        return weight.scatter_add(1, self.places.long(), self.sparse)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, rank={self.rank}"
