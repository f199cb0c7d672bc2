"""The language-model head. It works in chunks of tokens, so the logits never exist whole.

Shapes: T = tokens, D = width, C = tokens of a chunk, V = vocabulary.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import total
from shoestring.kernels.rows import cross_entropy
from shoestring.models.stage import Context, Cost, Head
from shoestring.nn.layers import Tape
from shoestring.nn.linear import Linear, Saved
from shoestring.nn.norms import Norm

_CHUNK_BYTES = 64 * 2**20


class LanguageHead(Head):
    def __init__(self, norm: Norm, linear: Linear) -> None:
        super().__init__()
        self.norm, self.linear = norm, linear
        self.weights = (*norm.weights, *linear.weights)
        self.chunk = min(512, max(64, _CHUNK_BYTES // (4 * linear.outputs) // 128 * 128))

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens, width, vocab = sequences * seq, self.linear.inputs, self.linear.outputs
        chunk = min(tokens, self.chunk)
        linear = self.linear.memory(chunk)
        return Cost(
            work=4 * ((3 + len(self.norm.weights)) * tokens * width + chunk * (vocab + 2 * width)) + linear.work,
            derived=linear.derived,
            packed=linear.packed,
            cached=linear.cached,
            uses=-(-tokens // chunk),
            float_flops=self.linear.flops(tokens),
            row_bytes=4 * tokens * (2 * width + vocab),
        )

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        return self.linear.forward(self.norm(x_TD, context.bench)[0], context.bench)

    def _chunks(self, h_TD: Tensor, targets_T: Tensor) -> Iterator[tuple[Tensor, Saved]]:
        """Only the supervised tokens: a prompt needs no logits."""
        supervised = (targets_T >= 0).nonzero()[:, 0]
        for start in range(0, len(supervised), self.chunk):
            chunk_C = supervised[start : start + self.chunk]
            h_CD = torch.index_select(h_TD, 0, chunk_C, out=empty(len(chunk_C), h_TD.shape[1]))
            yield chunk_C, self.linear.prepare(h_CD)

    @torch.no_grad()
    def loss(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> float:
        return sum(
            total(cross_entropy(self.linear.product(saved, context.bench), targets_T[chunk_C], 0.0))
            for chunk_C, saved in self._chunks(self.norm(x_TD, context.bench)[0], targets_T)
        )

    def learn(self, x_TD: Tensor, targets_T: Tensor, context: Context, scale: float) -> tuple[float, Tensor]:
        h_TD, _ = self.norm(x_TD.requires_grad_(), context.bench)
        loss, dh_TD = 0.0, empty(*h_TD.shape).zero_()
        for chunk_C, saved in self._chunks(h_TD.detach(), targets_T):
            logits_CV = self.linear.product(saved, context.bench)
            loss += total(cross_entropy(logits_CV, targets_T[chunk_C], scale))
            dh_TD.index_copy_(0, chunk_C, self.linear.differentiate(saved, logits_CV, context.bench))
            del logits_CV, saved  # before the next chunk's are made
        dx_TD = Tape(x_TD, h_TD).backward(dh_TD)
        assert dx_TD is not None
        return loss, dx_TD
