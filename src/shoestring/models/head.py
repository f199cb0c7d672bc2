"""The heads: logits of tokens or of labels, made in chunks so that they never exist whole; or a vector for each text.

Shapes: T = tokens, R = some of those, B = samples, D = width, C = tokens of a chunk, V = vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import HERE, total
from shoestring.kernels.rows import cross_entropy
from shoestring.models.layer_factory import LayerFactory
from shoestring.models.pooling import Pooling
from shoestring.models.stage import Context, Cost, Head, LossOnLogits
from shoestring.nn.layers import Tape, dropped
from shoestring.nn.linear import Linear, LinearBytes, SavedInput
from shoestring.nn.norms import Norm
from shoestring.nn.weights import Weight

_CHUNK_BYTES = 64 * 2**20
_GPU_CHUNKS = 8  # a GPU takes so many at once, or it would wait for Python


@dataclass(frozen=True)
class Transform:
    """What an encoder's head does between its norm and its logits."""

    linear: Linear
    activation: Callable[[Tensor], Tensor]
    norm: Norm | None = None
    dropouts: tuple[float, float] = (0.0, 0.0)  # before it and after it

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (*self.linear.weights, *(self.norm.weights if self.norm else ()))

    def __call__(self, h_TD: Tensor, context: Context) -> Tensor:
        h_TD = dropped(h_TD, context.dropout(self.dropouts[0], "before pooling"))
        h_TD = self.activation(self.linear(h_TD, context.weight_cache))
        h_TD = dropped(h_TD, context.dropout(self.dropouts[1], "after pooling"))
        return self.norm(h_TD, context.weight_cache)[0] if self.norm else h_TD


class LogitHead(Head):
    def __init__(
        self, norm: Norm | None, linear: Linear, transform: Transform | None = None, *, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self._dropout = dropout  # of its input
        self.norm = norm
        self.linear = linear
        self.transform = transform
        self.weights = (*(norm.weights if norm else ()), *(transform.weights if transform else ()), *linear.weights)
        self.outputs = linear.outputs
        self.chunk = min(512, max(64, _CHUNK_BYTES // (4 * linear.outputs) // 128 * 128))
        self.chunk *= 1 if HERE.is_cpu else _GPU_CHUNKS

    def cost(self, sequences: int, seq: int, chunk: int | None = None) -> Cost:
        tokens = sequences * seq
        width = self.linear.inputs
        chunk = min(tokens, chunk or self.chunk)
        linear = self.linear.memory(chunk)
        inner = self.transform.linear.memory(tokens) if self.transform else LinearBytes(0, 0, 0, 0)
        hidden_states = (
            (3 + 2 * bool(self._dropout) + (len(self.norm.weights) if self.norm else 0)) * 4 * tokens * width
        )
        logits = 4 * chunk * (self.outputs + 2 * width)
        return Cost(
            work=hidden_states + logits + linear.work + 5 * inner.saved + inner.work,
            derived=linear.derived,
            packed=linear.packed,
            cached=linear.cached + inner.cached,
            unpooled=2 * inner.saved + linear.unpooled,
            uses=-(-tokens // chunk),
            float_flops=self.linear.flops(tokens),
            row_bytes=4 * tokens * (2 * width + self.outputs),
        )

    def features(self, x_TD: Tensor, context: Context) -> Tensor:
        h_TD = self.norm(x_TD, context.weight_cache)[0] if self.norm else x_TD
        h_TD = dropped(h_TD, context.dropout(self._dropout, "before logits"))
        return self.transform(h_TD, context) if self.transform else h_TD

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        return self.linear(self.features(x_TD, context), context.weight_cache)

    def _chunks(self, h_TD: Tensor, targets_T: Tensor, chunk: int) -> Iterator[tuple[Tensor, SavedInput]]:
        """Only the supervised tokens: a prompt needs no logits."""
        supervised = (targets_T >= 0).nonzero()[:, 0]
        for start in range(0, len(supervised), chunk):
            tokens_C = supervised[start : start + chunk]
            yield tokens_C, self.linear.prepare(gathered(h_TD, tokens_C))

    def logit_chunks(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> Iterator[tuple[Tensor, Tensor]]:
        """Each chunk's tokens, and their logits."""
        for tokens_C, saved in self._chunks(self.features(x_TD, context), targets_T, self.chunk):
            yield tokens_C, self.linear.forward(saved, context.weight_cache)

    def _losses(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> Iterator[tuple[Tensor, Tensor]]:
        for tokens_C, logits_CV in self.logit_chunks(x_TD, targets_T, context):
            yield tokens_C, cross_entropy(logits_CV, targets_T[tokens_C], 0.0)
            del logits_CV  # before the next chunk's are made

    @torch.no_grad()
    def loss(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> float:
        return sum(total(losses_C) for _, losses_C in self._losses(x_TD, targets_T, context))

    @torch.no_grad()
    def log_probs(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> Tensor:
        log_probs_T = x_TD.new_zeros(len(x_TD))
        for tokens_C, losses_C in self._losses(x_TD, targets_T, context):
            log_probs_T[tokens_C] = -losses_C
        return log_probs_T

    @torch.no_grad()
    def score_targets(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        log_probs_T = x_TD.new_zeros(len(x_TD))
        is_missed_T = torch.zeros_like(log_probs_T, dtype=torch.bool)
        for tokens_C, logits_CV in self.logit_chunks(x_TD, targets_T, context):
            targets_C = targets_T[tokens_C]
            is_missed_T[tokens_C] = logits_CV.amax(1) > logits_CV.gather(1, targets_C[:, None])[:, 0]
            log_probs_T[tokens_C] = -cross_entropy(logits_CV, targets_C, 0.0)
            del logits_CV  # before the next chunk's are made
        return log_probs_T, is_missed_T

    def backward(
        self,
        x_TD: Tensor,
        targets_T: Tensor,
        context: Context,
        loss_on_logits: LossOnLogits,
        *,
        chunk: int | None = None,
        cross_entropy_scale: float | None = None,
    ) -> tuple[float, Tensor]:
        weight_cache = context.weight_cache
        h_TD = self.features(x_TD.requires_grad_(), context)
        dh_TD = empty(*h_TD.shape).zero_()
        loss = 0.0
        for tokens_C, saved in self._chunks(h_TD.detach(), targets_T, chunk or self.chunk):
            logits_CV = self.linear.forward(saved, weight_cache)
            loss += loss_on_logits(logits_CV, tokens_C)
            if cross_entropy_scale is None:
                dh_CD = self.linear.backward(saved, logits_CV, weight_cache)
            else:
                dh_CD = self.linear.backward_from_logits(saved, logits_CV, weight_cache, cross_entropy_scale)
            dh_TD.index_copy_(0, tokens_C, dh_CD)
            del logits_CV, saved, dh_CD  # before the next chunk's are made
        dx_TD = Tape(x_TD, h_TD).backward(dh_TD)
        assert dx_TD is not None
        return loss, dx_TD


class PoolingHead(Head):
    """Makes one vector of each sample, from those of its tokens that have a target."""

    def __init__(self, norm: Norm | None, width: int, pooling: Pooling) -> None:
        super().__init__()
        self.norm = norm
        self.weights = norm.weights if norm else ()
        self.outputs = width
        self._pooling = pooling

    def cost(self, sequences: int, seq: int, chunk: int | None = None) -> Cost:
        size = 4 * sequences * seq * self.outputs
        return Cost(work=(3 + len(self.weights)) * size, unpooled=4 * size, row_bytes=4 * size)

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        return self.norm(x_TD, context.weight_cache)[0] if self.norm else x_TD

    def vectors(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> Tensor:
        """Return [B, D]."""
        mode = self._pooling.mode
        rows_R = (targets_T >= 0).nonzero()[:, 0]
        samples_R = ((context.positions_T == 0).cumsum(0) - 1).to(rows_R.device)[rows_R]
        counts_B = samples_R.bincount()
        if mode in ("cls", "lasttoken"):
            rows_R = rows_R[counts_B.cumsum(0) - (counts_B if mode == "cls" else 1)]
        pooled: Tensor = self(x_TD, context).index_select(0, rows_R)
        zeros_BD = pooled.new_zeros(len(counts_B), self.outputs)
        if mode == "mean":
            pooled = zeros_BD.index_add(0, samples_R, pooled) / counts_B[:, None]
        elif mode == "max":
            pooled = zeros_BD.scatter_reduce(
                0, samples_R[:, None].expand_as(pooled), pooled, "amax", include_self=False
            )
        return torch.nn.functional.normalize(pooled) if self._pooling.normalizes else pooled

    def _has_no_logits(self, *_: Any, **__: Any) -> Any:
        raise TypeError("an embedding model has no logits")

    loss = log_probs = score_targets = backward = _has_no_logits


def gathered(h_TD: Tensor, tokens_C: Tensor) -> Tensor:
    return torch.index_select(h_TD, 0, tokens_C, out=empty(len(tokens_C), h_TD.shape[1]))


def decoder_head(parts: LayerFactory, norm: Norm, embedding: Weight) -> LogitHead:
    config = parts.config
    if config.labels:
        return LogitHead(norm, parts.dense([parts.table("score", len(config.labels))]))
    return LogitHead(norm, parts.output(embedding if config.shape.tied else parts.vocabulary("lm_head")))
