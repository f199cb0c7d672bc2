"""The head: logits of tokens or of labels, and their loss. It works in chunks, so the logits never exist whole.

Shapes: T = tokens, D = width, C = tokens of a chunk, V = vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import total
from shoestring.kernels.rows import cross_entropy
from shoestring.models.native.parts import Parts
from shoestring.models.stage import Context, Cost, Head
from shoestring.nn.layers import Tape
from shoestring.nn.linear import Linear, LinearBytes, Saved
from shoestring.nn.norms import Norm
from shoestring.nn.weights import Weight

_CHUNK_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Transform:
    """What an encoder's head does between its norm and its logits."""

    linear: Linear
    activation: Callable[[Tensor], Tensor]
    norm: Norm | None = None

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (*self.linear.weights, *(self.norm.weights if self.norm else ()))

    def __call__(self, h_TD: Tensor, context: Context) -> Tensor:
        h_TD = self.activation(self.linear(h_TD, context.weight_cache))
        return self.norm(h_TD, context.weight_cache)[0] if self.norm else h_TD


class LogitHead(Head):
    def __init__(self, norm: Norm, linear: Linear, transform: Transform | None = None) -> None:
        super().__init__()
        self.norm, self.linear, self.transform = norm, linear, transform
        self.weights = (*norm.weights, *(transform.weights if transform else ()), *linear.weights)
        self.chunk = min(512, max(64, _CHUNK_BYTES // (4 * linear.outputs) // 128 * 128))

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens, width, vocab = sequences * seq, self.linear.inputs, self.linear.outputs
        chunk, x = min(tokens, self.chunk), 4 * tokens * width
        linear, inner = self.linear.memory(chunk), LinearBytes(0, 0, 0, 0)
        if self.transform:
            inner = self.transform.linear.memory(tokens)
        return Cost(
            work=(3 + len(self.norm.weights)) * x
            + 4 * chunk * (vocab + 2 * width)
            + linear.work
            + 3 * inner.saved
            + inner.work,
            derived=linear.derived,
            packed=linear.packed,
            cached=linear.cached + inner.cached,
            unpooled=2 * inner.saved,
            uses=-(-tokens // chunk),
            float_flops=self.linear.flops(tokens),
            row_bytes=4 * tokens * (2 * width + vocab),
        )

    def features(self, x_TD: Tensor, context: Context) -> Tensor:
        h_TD, _ = self.norm(x_TD, context.weight_cache)
        return self.transform(h_TD, context) if self.transform else h_TD

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        return self.linear(self.features(x_TD, context), context.weight_cache)

    def _chunks(self, h_TD: Tensor, targets_T: Tensor) -> Iterator[tuple[Tensor, Saved]]:
        """Only the supervised tokens: a prompt needs no logits."""
        supervised = (targets_T >= 0).nonzero()[:, 0]
        for start in range(0, len(supervised), self.chunk):
            chunk_C = supervised[start : start + self.chunk]
            yield chunk_C, self.linear.prepare(gathered(h_TD, chunk_C))

    @torch.no_grad()
    def loss(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> float:
        return sum(
            total(cross_entropy(self.linear.forward(saved, context.weight_cache), targets_T[chunk_C], 0.0))
            for chunk_C, saved in self._chunks(self.features(x_TD, context), targets_T)
        )

    def _to_gradient(
        self, logits_CV: Tensor, chunk_C: Tensor, targets_C: Tensor, context: Context, scale: float
    ) -> float:
        """Replace the logits by their gradient, and return the summed loss."""
        return total(cross_entropy(logits_CV, targets_C, scale))

    def learn(self, x_TD: Tensor, targets_T: Tensor, context: Context, scale: float) -> tuple[float, Tensor]:
        h_TD = self.features(x_TD.requires_grad_(), context)
        loss, dh_TD = 0.0, empty(*h_TD.shape).zero_()
        for chunk_C, saved in self._chunks(h_TD.detach(), targets_T):
            logits_CV = self.linear.forward(saved, context.weight_cache)
            loss += self._to_gradient(logits_CV, chunk_C, targets_T[chunk_C], context, scale)
            dh_TD.index_copy_(0, chunk_C, self.linear.backward(saved, logits_CV, context.weight_cache))
            del logits_CV, saved  # before the next chunk's are made
        dx_TD = Tape(x_TD, h_TD).backward(dh_TD)
        assert dx_TD is not None
        return loss, dx_TD


def gathered(h_TD: Tensor, chunk_C: Tensor) -> Tensor:
    return torch.index_select(h_TD, 0, chunk_C, out=empty(len(chunk_C), h_TD.shape[1]))


def decoder_head(parts: Parts, norm: Norm, embedding: Weight) -> LogitHead:
    config = parts.config
    if config.objective == "classify":
        return LogitHead(norm, parts.dense([parts.table("score", len(config.labels))]))
    return LogitHead(norm, parts.output(embedding if config.shape.tied else parts.table("lm_head", config.shape.vocab)))
