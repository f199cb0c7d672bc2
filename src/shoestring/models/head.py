"""The language-model head. It works in chunks of tokens, so the logits never exist whole.

Shapes: T = tokens, D = width, C = tokens of a chunk, V = vocabulary.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.rows import cross_entropy
from shoestring.models.stage import Context, Cost, Head
from shoestring.nn.layers import Tape, rms_norm
from shoestring.nn.linear import Linear, Saved
from shoestring.nn.weights import Weight

_CHUNK_BYTES = 64 * 2**20


class LanguageHead(Head):
    def __init__(self, gain: Weight, eps: float, linear: Linear) -> None:
        super().__init__()
        self.gain, self.eps, self.linear = gain, eps, linear
        self.weights = (gain, *linear.weights)
        self.chunk = min(512, max(64, _CHUNK_BYTES // (4 * linear.outputs) // 128 * 128))

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens, width, vocab = sequences * seq, self.linear.inputs, self.linear.outputs
        chunk = min(tokens, self.chunk)
        linear = self.linear.memory(chunk)
        return Cost(
            work=4 * (4 * tokens * width + chunk * (vocab + width)) + linear.work,
            derived=linear.derived,
            packed=linear.packed,
            uses=-(-tokens // chunk),
            float_flops=self.linear.flops(tokens),
            row_bytes=4 * tokens * (2 * width + vocab),
        )

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        h_TD, _ = rms_norm(x_TD, self.gain, self.eps, context.bench)
        return self.linear.forward(h_TD, context.bench)

    def _chunks(self, h_TD: Tensor) -> Iterator[tuple[slice, Saved]]:
        for start in range(0, len(h_TD), self.chunk):
            chunk = slice(start, start + self.chunk)
            yield chunk, self.linear.prepare(h_TD[chunk])

    @torch.no_grad()
    def loss(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> float:
        h_TD, _ = rms_norm(x_TD, self.gain, self.eps, context.bench)
        return sum(
            float(cross_entropy(self.linear.product(saved, context.bench), targets_T[chunk], 0.0).double().sum())
            for chunk, saved in self._chunks(h_TD)
        )

    def learn(self, x_TD: Tensor, targets_T: Tensor, context: Context, scale: float) -> tuple[float, Tensor]:
        h_TD, _ = rms_norm(x_TD.requires_grad_(), self.gain, self.eps, context.bench)
        total, dh_TD = 0.0, empty(*h_TD.shape)
        for chunk, saved in self._chunks(h_TD.detach()):
            logits_CV = self.linear.product(saved, context.bench)
            total += float(cross_entropy(logits_CV, targets_T[chunk], scale).double().sum())
            dh_TD[chunk] = self.linear.differentiate(saved, logits_CV, context.bench)
            del logits_CV  # before the next chunk's are made
        dx_TD = Tape(x_TD, h_TD).backward(dh_TD)
        assert dx_TD is not None
        return total, dx_TD
