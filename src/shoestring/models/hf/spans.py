"""A part of a transformers model, from one cut to another, on a micro-batch. Shapes: T = tokens, B = rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoestring.kernels.device import here
from shoestring.kernels.mixers.attention import Heads
from shoestring.models.hf.call import HEAD, TOKENS, Call, CannotRun, Values
from shoestring.models.hf.rows import BatchLayout, Rows, rows_of
from shoestring.models.hf.skeleton import Skeleton
from shoestring.models.kv_cache import Cache


@dataclass(frozen=True)
class Span:
    start: int
    stop: int
    layout: BatchLayout
    weights: tuple[str, ...]  # those that count, in the order of their use
    input_shape: tuple[int, ...] = ()  # of one token's hidden states
    overwrites_input: bool = False
    attends_only: bool = False  # tokens meet in our attention, and nowhere else
    heads: tuple[Heads, ...] = ()  # of each use of our attention


@dataclass(frozen=True)
class Tokens:
    ids_T: Tensor
    positions_T: Tensor
    seq: int
    cache: Cache | None = None
    drops: bool = False  # the model is in training mode
    dropout_seeds_T: Tensor | None = None
    token_types_T: Tensor | None = None


@dataclass
class Result:
    y: Tensor  # [T, the width]
    router_logits: list[Tensor] = field(default_factory=list)  # each [T, experts]
    attention: list[Heads] = field(default_factory=list)
    recurs: bool = False
    drops: bool = False
    overwrote_input: bool = False


def by_token(hidden_states: Tensor, rows: Rows, stop: int) -> Tensor:
    """A classifier's pooled vector goes to every token of its sample."""
    if stop == HEAD and hidden_states.ndim == 2 and len(hidden_states) == rows.shape[0]:
        hidden_states = hidden_states[:, None].expand(*rows.shape, -1)
    if hidden_states.shape[:2] != rows.shape:
        raise CannotRun("its hidden states are not a vector for each token")
    return rows.gather(hidden_states).flatten(1)


def _calls(span: Span, values: Values, x: Tensor, tokens: Tokens) -> Iterator[Call]:
    for rows in rows_of(tokens.positions_T, span.layout):
        own = None
        if span.start != TOKENS:
            own = x if rows.tokens == slice(0, len(x)) else x[rows.tokens]
            own = rows.spread((own.clone() if span.overwrites_input else own).unflatten(1, span.input_shape))
        seeds_T = None if tokens.dropout_seeds_T is None else tokens.dropout_seeds_T[rows.tokens]
        yield Call(values, rows, span.start, span.stop, own, frozenset(span.weights), tokens.seq, tokens.cache, seeds_T)


def _version(x: Tensor | None) -> int:
    return 0 if x is None else x._version


def run_span(skeleton: Skeleton, span: Span, values: Values, x: Tensor, tokens: Tokens) -> Result:
    outputs = []
    result = Result(x)
    for call in _calls(span, values, x, tokens):
        rows = call.rows
        version = _version(call.x)
        types_T = tokens.token_types_T
        types = {} if types_T is None else {"token_type_ids": here(rows.spread(types_T[rows.tokens]))}
        hidden_states = skeleton.run(call, tokens.ids_T[rows.tokens], drops=tokens.drops, **types)
        outputs.append(by_token(hidden_states, rows, span.stop))
        result.router_logits += [rows.gather(each.view(*rows.shape, -1)) for each in call.router_logits]
        result.attention += call.attention
        result.recurs |= call.recurs
        result.drops |= call.drops
        result.overwrote_input |= _version(call.x) != version
    result.y = (torch.cat(outputs) if outputs[1:] else outputs[0]).contiguous()
    return result
