"""Text of any length through a bounded window (ReAttention, Liu et al. 2024).

A token attends to the first tokens, to the latest, and to spans from between that its queries score highest.
Keys are kept unrotated, so they are all scored as if equally far away, and get consecutive positions once chosen.
Shapes: T = new tokens, J = Q, K and V joined, H = heads, G = key-value heads, E = a head's size, P = a page's tokens.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch
from shoestring.engine.runner import ModelRunner
from shoestring.kernels.buffers import empty
from shoestring.kernels.mixers.attention import Heads, rotate
from shoestring.models.config import ModelConfig
from shoestring.models.kv_cache import attend_last
from shoestring.models.stage import Context
from shoestring.store.store import Store

PAGE = 256  # tokens
FAR = "far"  # the family of the pages that are on disk
_VOTES = 4  # of each query in each head


@dataclass(frozen=True)
class Window:
    size: int

    @property
    def first(self) -> int:
        return min(32, self.size // 16)

    @property
    def recent(self) -> int:
        return self.size // 2

    @property
    def span(self) -> int:
        return min(32, self.size // 16)

    @property
    def chunk(self) -> int:
        """Tokens taken in at once. They share one choice of spans."""
        return min(128, self.size // 4)

    def work_bytes(self, config: ModelConfig) -> int:
        """Each layer's unfinished page and last queries, and one layer's scores and copies of its window."""
        shape = config.shape
        queries = shape.heads * shape.head_size
        kv = 2 * shape.kv_heads * shape.head_size
        scores = 3 * shape.heads * self.chunk * max(PAGE, self.size)
        return 4 * (shape.layers * (PAGE * kv + self.chunk * queries) + scores + 3 * self.size * (kv + queries))


@dataclass
class _Layer:
    number: int
    tail: Tensor  # [2, P, G E]: the keys and values since the last whole page
    pages: list[str] = field(default_factory=list)  # each is the keys' name in the store, but for a last "k"
    asked: Tensor | None = None  # the queries of the tokens before the present ones


class WindowCache:
    hf_state = None

    def __init__(self, window: Window, store: Store, near_bytes: int, *, peeks: bool) -> None:
        """Pages stay in RAM until they take `near_bytes`.

        Unless it `peeks`, a chunk's later tokens have no say in its spans, as they must not when they are being scored.
        """
        self.window = window
        self._store = store
        self._near_bytes = near_bytes
        self._peeks = peeks
        self._layers: dict[Hashable, _Layer] = {}
        store.place({FAR}, window=0)

    def _read(self, layer: _Layer, part: int, tokens: range) -> Tensor:
        """Keys (0) or values (1), from within one page."""
        page = tokens.start // PAGE
        rows = range(tokens.start % PAGE, (tokens.stop - 1) % PAGE + 1)
        if page == len(layer.pages):
            return layer.tail[part, rows.start : rows.stop]
        return self._store.read(self._store.specs[layer.pages[page] + "kv"[part]], rows)

    def _rewind(self, layer: _Layer, start: int) -> None:
        if (page := start // PAGE) < len(layer.pages):
            for part in (0, 1):
                layer.tail[part] = self._read(layer, part, range(page * PAGE, (page + 1) * PAGE))
        while len(layer.pages) > page:
            name = layer.pages.pop()
            self._near_bytes += layer.tail.nbytes * (not name.startswith(FAR))
            for letter in "kv":
                self._store.delete(name + letter)

    def _append(self, layer: _Layer, start: int, kv_2TX: Tensor) -> None:
        for tokens in _by_page(range(start, start + kv_2TX.shape[1])):
            at = tokens.start % PAGE
            layer.tail[:, at : at + len(tokens)] = kv_2TX[:, tokens.start - start : tokens.stop - start]
            if tokens.stop % PAGE == 0:
                is_near = self._near_bytes >= layer.tail.nbytes
                self._near_bytes -= layer.tail.nbytes * is_near
                layer.pages.append(name := f"{'near' if is_near else FAR}#{layer.number}/{len(layer.pages)}")
                for letter, part in zip("kv", layer.tail, strict=True):
                    self._store.put(name + letter, empty(*part.shape).copy_(part))

    def _scores(self, layer: _Layer, q_GXE: Tensor, tokens: range) -> Tensor:
        return torch.bmm(q_GXE, self._read(layer, 0, tokens).view(len(tokens), len(q_GXE), -1).permute(1, 2, 0))

    def _votes(self, layer: _Layer, q_HTE: Tensor, middle: range, heads: Heads) -> list[int]:
        """The tokens that some query ranks among its best, by the sum of the attention that they would get.

        The first tokens compete for it. A head that is looking for nothing attends to those, and so has little say.
        """
        q_GXE = q_HTE.reshape(heads.kv, -1, heads.size) * heads.size**-0.5
        totals_GX = self._scores(layer, q_GXE, range(middle.start)).logsumexp(-1)
        best = torch.empty(*q_GXE.shape[:2], 0)
        places = torch.empty(*q_GXE.shape[:2], 0, dtype=torch.long)
        for tokens in _by_page(middle):
            scores_GXP = self._scores(layer, q_GXE, tokens)
            totals_GX = totals_GX.logaddexp(scores_GXP.logsumexp(-1))
            top, index = scores_GXP.topk(min(_VOTES, len(tokens)))
            best, order = torch.cat([best, top], -1).topk(min(_VOTES, best.shape[-1] + top.shape[-1]))
            places = torch.cat([places, index + tokens.start], -1).gather(-1, order)
        shares = (best - totals_GX[..., None]).exp_()
        voted, which = np.unique(places.numpy().ravel(), return_inverse=True)
        ranked: list[int] = voted[np.argsort(-np.bincount(which, shares.numpy().ravel()), kind="stable")].tolist()
        return ranked

    def _visible(self, layer: _Layer, q_HTE: Tensor, stop: int, heads: Heads) -> list[range]:
        window = self.window
        if stop <= window.size:
            return [range(stop)]
        middle = range(window.first, stop - window.recent)
        chosen = set[int]()
        room = window.size - window.first - window.recent
        for token in self._votes(layer, q_HTE, middle, heads):
            start = min(max(token - window.span // 2, middle.start), middle.stop - window.span)
            if len(more := chosen.union(range(start, start + window.span))) > room:
                break
            chosen = more
        tokens = np.array([*range(middle.start), *sorted(chosen), *range(middle.stop, stop)])
        return [range(run[0], run[-1] + 1) for run in np.split(tokens, np.flatnonzero(np.diff(tokens) > 1) + 1)]

    def attend(self, layer: Hashable, qkv_TJ: Tensor, positions_T: Tensor, rotation: Tensor, heads: Heads) -> Tensor:
        start = int(positions_T[0])
        count = len(qkv_TJ)
        width = heads.queries * heads.size
        if layer not in self._layers:
            self._layers[layer] = _Layer(len(self._layers), empty(2, PAGE, heads.kv * heads.size))
        own = self._layers[layer]
        q_HTE = qkv_TJ[:, :width].view(count, heads.queries, -1).transpose(0, 1)
        self._rewind(own, start)
        self._append(own, start, qkv_TJ[:, width:].view(count, 2, -1).transpose(0, 1))
        asking = q_HTE
        if not self._peeks:
            asking = torch.cat([own.asked, q_HTE[:, :1]], 1) if own.asked is not None and start else q_HTE[:, :1]
            own.asked = q_HTE.clone()
        # By the mean over the distances at which a span may come to lie. That cancels the fast rotations.
        far = rotation[self.window.recent : self.window.size - self.window.first].mean(0, keepdim=True)
        asking = rotate(asking[None], far)[0]
        runs = [part for run in self._visible(own, asking, start + count, heads) for part in _by_page(run)]
        keys, values = (
            torch.cat([self._read(own, part, run) for run in runs]).view(1, -1, heads.kv, heads.size).transpose(1, 2)
            for part in (0, 1)
        )
        seen = keys.shape[2]
        return attend_last(
            rotate(q_HTE[None], rotation[seen - count : seen]), rotate(keys, rotation[:seen]), values, heads
        )


@dataclass(frozen=True)
class WindowScorer:
    runner: ModelRunner
    cache: WindowCache

    @torch.no_grad()
    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        """The summed loss, taking each sample in as if it were being generated."""
        runner = self.runner
        nats = 0.0
        for ids_S, targets_S in (map(torch.from_numpy, each[:2]) for each in batch):
            for positions_T in torch.arange(len(ids_S)).split(self.cache.window.chunk):
                context = Context(runner.weight_cache, positions_T, runner.seq, self.cache)
                x_TD = runner.continued(ids_S[positions_T], context)
                nats += runner.model.head.loss(x_TD, targets_S[positions_T], context)
                runner.weight_cache.release()
        return nats


def _by_page(tokens: range) -> list[range]:
    starts = [tokens.start, *range(tokens.start // PAGE * PAGE + PAGE, tokens.stop, PAGE)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], tokens.stop], strict=True)]
