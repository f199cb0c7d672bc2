"""Frozen matrices that are held in 8 bits or fewer and multiplied in 8, alone or with LoRA adapters.

Rows of a ggml type stay as they are in the store. A tile of them is packed to 8 bits when it is used.

Shapes: T = tokens, K = inputs, W = K padded, N = outputs, R = rows of a tile, B = bytes in a row,
A = the rank as the kernels take it, J = A for each adapter, side by side.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.frozen import packed
from shoestring.kernels.frozen import rows as stored_rows
from shoestring.kernels.frozen.packed import Rounded, Thin
from shoestring.kernels.frozen.references import padded
from shoestring.kernels.library import is_native
from shoestring.nn.linear import Extended, Linear, LinearBytes, SavedInput
from shoestring.nn.lora import adapter_weights
from shoestring.nn.weights import Weight, WeightCache
from shoestring.settings.run_config import Lora

# Entries of the logits' gradient below this share of the largest possible are sampled, not all multiplied.
_SPARSE_THRESHOLD = 2.0**-12
_FEW_TOKENS = 4  # when generating, so many are multiplied by ggml rows as they are, without packing them

# Gives the thin product, if any, that goes with these rows of a matrix.
ThinOf = Callable[[Weight, range], Thin | None]


def _no_thin(_matrix: Weight, _rows: range) -> None:
    return None


def _rounded(saved: SavedInput) -> Rounded:
    return Rounded(*saved[:2])


def _kind(matrix: Weight) -> str:
    assert matrix.packing
    return matrix.packing.kind


class PackedLinear(Linear):
    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__(weights)
        self._tiles = list(self.tiles())
        self._row_bytes = packed.row_bytes(packed.KIND, self.inputs)

    def memory(self, tokens: int) -> LinearBytes:
        tallest = max(len(rows) for _, rows, _ in self._tiles)
        copies = [len(rows) * self._row_bytes for matrix, rows, _ in self._tiles if _kind(matrix) != packed.KIND]
        work = packed.work_bytes(tokens, tallest, self.inputs) + max(copies, default=0)
        unpooled = 0 if is_native() else 16 * (tallest + tokens) * padded(self.inputs) + 16 * tokens * tallest
        saved = packed.rounded_bytes(tokens, self.inputs) + 4 * tokens
        return LinearBytes(saved, work, 0, 0, cached=sum(copies), unpooled=unpooled)

    def prepare(self, x_TK: Tensor) -> SavedInput:
        x_TK = x_TK.contiguous()
        rounded = packed.round_inputs(x_TK)
        return (*rounded, x_TK) if len(x_TK) <= _FEW_TOKENS else rounded

    def _packed_tile(self, matrix: Weight, rows: range, weight_cache: WeightCache) -> Tensor:
        kind = _kind(matrix)
        if kind == packed.KIND:
            return weight_cache.stored(matrix, rows)

        def pack() -> Tensor:
            return packed.pack_rows(kind, weight_cache.stored(matrix, rows), self.inputs)

        # Copies that outlived the turn would double the model's size.
        return pack() if weight_cache.keeps_derived else weight_cache.cached((matrix.spec.name, rows), pack)

    def forward(
        self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor | None = None, thin_of: ThinOf = _no_thin
    ) -> Tensor:
        x = _rounded(saved)
        y_TN = empty(len(x.scales_T), self.outputs)
        is_generating = (
            len(x.scales_T) <= _FEW_TOKENS and weight_cache.step is None and not weight_cache.is_batch_invariant
        )
        for matrix, rows, columns in self._tiles:
            y_TR = y_TN[:, columns]
            onto_TR = None if onto_TN is None else onto_TN[:, columns]
            thin = thin_of(matrix, rows)
            if is_generating and _kind(matrix) != packed.KIND:
                stored_rows.matvec(saved[2], _kind(matrix), weight_cache.stored(matrix, rows), y_TR)
                if thin:
                    for token in range(len(y_TR)):  # one by one, so that guesses change no rounding
                        y_TR[token].addmv_(thin.matrix, thin.tokens_TA[token])
                if onto_TR is not None:
                    y_TR.add_(onto_TR)
            else:
                packed.forward(x, self._packed_tile(matrix, rows, weight_cache), y_TR, onto_TR, thin)
        return y_TN

    def forward_onto(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor) -> Tensor:
        return self.forward(saved, weight_cache, onto_TN.contiguous())

    def backward(
        self, _saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache, thin_of: ThinOf = _no_thin
    ) -> Tensor:
        dx_TW = empty(len(dy_TN), padded(self.inputs))
        for matrix, rows, columns in self._tiles:
            packed.backward(
                dy_TN[:, columns],
                self._packed_tile(matrix, rows, weight_cache),
                dx_TW,
                accumulate=columns.start > 0,
                thin=thin_of(matrix, rows),
            )
        return packed.unrotate(dx_TW, self.inputs)

    def backward_from_logits(
        self, _saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache, scale: float
    ) -> Tensor:
        (matrix,) = self.matrices
        kind = _kind(matrix)
        dx_TW = empty(len(dy_TN), stored_rows.stored_width(kind, self.inputs)).zero_()
        for _, rows, columns in self._tiles:
            tile_RB = weight_cache.stored(matrix, rows)
            stored_rows.sparse_backward(dy_TN[:, columns], kind, tile_RB, scale * _SPARSE_THRESHOLD, dx_TW)
        return stored_rows.as_plain(kind, dx_TW, self.inputs)


class _Adapter(NamedTuple):
    down: Weight
    up: Weight
    columns: slice  # of the outputs
    ranks: slice  # of J


class _Factors(NamedTuple):
    """The adapters' weights as the kernels take them. A is times alpha / rank."""

    down_JK: Tensor
    down_packed_JB: Tensor
    ups_NA: dict[Weight, Tensor]  # by the matrix beside which each stands


class PackedLoraLinear(Extended):
    """The product with B goes into the frozen matrix's forward kernel, and that with A into its backward kernel."""

    inner: PackedLinear

    def __init__(self, inner: PackedLinear, targets: Sequence[Weight], lora: Lora) -> None:
        padded_rank = lora.rank + -lora.rank % packed.RANK_MULTIPLE
        adapters: dict[Weight, _Adapter] = {}
        for matrix, columns in inner.columns():
            if matrix in targets:
                down, up = adapter_weights(matrix.spec.name, inner.inputs, matrix.shape[0], lora.rank)
                first = len(adapters) * padded_rank
                adapters[matrix] = _Adapter(down, up, columns, slice(first, first + padded_rank))
        super().__init__(inner, [weight for adapter in adapters.values() for weight in (adapter.down, adapter.up)])
        self._adapters = adapters
        self._rank = lora.rank
        self._padded_rank = padded_rank
        self._joined_rank = padded_rank * len(adapters)
        self._scale = lora.alpha / lora.rank

    def flops(self, tokens: int) -> int:
        sides = sum(self.inputs + matrix.shape[0] for matrix in self._adapters)
        return self.inner.flops(tokens) + 2 * tokens * self._rank * sides

    def memory(self, tokens: int) -> LinearBytes:
        inner = self.inner.memory(tokens)
        outputs = [matrix.shape[0] for matrix in self._adapters]
        down = 4 * self._joined_rank * padded(self.inputs)
        factors = down + down // 3 + 4 * self._padded_rank * sum(outputs)
        thin = packed.thin_work_bytes(tokens, max(outputs), self.inputs, self._padded_rank)
        work = inner.work + 8 * tokens * self._joined_rank + 3 * down + thin
        return inner._replace(work=work, derived=factors, packed=factors)

    def _factors(self, weight_cache: WeightCache) -> _Factors:
        padding = self._padded_rank - self._rank

        def make() -> _Factors:
            downs = []
            ups_NA = {}
            for matrix, adapter in self._adapters.items():
                down = weight_cache.whole(adapter.down)
                up = weight_cache.whole(adapter.up)
                downs.append(functional.pad(down, (0, 0, 0, padding)) if padding else down)
                ups_NA[matrix] = functional.pad(up, (0, padding)) if padding else up
            down_JK = torch.cat(downs, out=empty(self._joined_rank, self.inputs)).mul_(self._scale)
            return _Factors(down_JK, packed.pack_floats(down_JK), ups_NA)

        return weight_cache.derived(self, make)

    def _narrow(self, x: Rounded, factors: _Factors) -> Tensor:
        """x A^T times alpha / rank, for all the adapters."""
        h_TJ = empty(len(x.scales_T), self._joined_rank)
        packed.forward(x, factors.down_packed_JB, h_TJ)
        return h_TJ

    def forward(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor | None = None) -> Tensor:
        factors = self._factors(weight_cache)
        h_TJ = self._narrow(_rounded(saved), factors)

        def thin_of(matrix: Weight, rows: range) -> Thin | None:
            if matrix not in self._adapters:
                return None
            return Thin(h_TJ[:, self._adapters[matrix].ranks], factors.ups_NA[matrix][rows.start : rows.stop])

        return self.inner.forward(saved, weight_cache, onto_TN, thin_of)

    def forward_onto(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor) -> Tensor:
        return self.forward(saved, weight_cache, onto_TN.contiguous())

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        x = _rounded(saved)
        factors = self._factors(weight_cache)
        h_TJ = self._narrow(x, factors)
        dh_TJ = empty(*h_TJ.shape)
        for matrix, adapter in self._adapters.items():
            dup_NA = packed.up_backward(
                dy_TN[:, adapter.columns], h_TJ[:, adapter.ranks], factors.ups_NA[matrix], dh_TJ[:, adapter.ranks]
            )
            weight_cache.add_gradient(adapter.up, dup_NA[:, : self._rank])
        ddown_JK = packed.down_backward(x, dh_TJ, self.inputs, self._scale)
        for adapter in self._adapters.values():
            weight_cache.add_gradient(adapter.down, ddown_JK[adapter.ranks][: self._rank])

        def thin_of(matrix: Weight, rows: range) -> Thin | None:
            is_first_tile = matrix is self.matrices[0] and rows.start == 0
            return Thin(dh_TJ, packed.rotate(factors.down_JK)) if is_first_tile else None

        return self.inner.backward(saved, dy_TN, weight_cache, thin_of)


def unpacked_rows(table: Weight, tile_RB: Tensor, indices: Tensor) -> Tensor:
    """Some rows of a packed table's tile, as floats."""
    found = torch.index_select(tile_RB, 0, indices, out=empty(len(indices), tile_RB.shape[1], dtype=torch.int8))
    return stored_rows.unpack(_kind(table), found, table.shape[1])
