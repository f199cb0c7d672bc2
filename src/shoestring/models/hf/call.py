"""One call of a transformers model: where its weights come from, and where it begins and ends.

A cut is a place where a stage may end. Cut 0 is the input of the first layer, and cut n the output of the n-th.
Shapes: T = tokens, K = a matrix's inputs, N = its outputs.
"""

from collections import Counter
from collections.abc import Container, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from shoestring.kernels.dropout import Dropout
from shoestring.models.hf.rows import Rows
from shoestring.models.kv_cache import Cache
from shoestring.models.stage import dropout_at

TOKENS = -1  # as a cut: the token ids
HEAD = 2**30  # as a cut: the input of the product that makes the logits
NOWHERE = HEAD + 1


class Values(Protocol):
    """The weights, by name."""

    def parameter(self, name: str) -> Tensor: ...

    def linear(self, name: str, x_TK: Tensor) -> Tensor: ...

    def lookup(self, name: str, ids_T: Tensor) -> Tensor: ...


class Reached(BaseException):
    """Ends a call at its cut. It is no `Exception`, which a model's code might catch."""

    def __init__(self, hidden_states: Tensor) -> None:
        self.hidden_states = hidden_states


class CannotRun(Exception):
    """Not in this way. Another layout may do."""


@dataclass
class Trace:
    """What a whole call did."""

    hidden_states: dict[int, Any] = field(default_factory=dict)  # by cut
    layers: list[str] = field(default_factory=list)  # as they were called
    tuple_sizes: list[int] = field(default_factory=list)  # of their results; 0 for a bare tensor
    uses: list[tuple[int, str]] = field(default_factory=list)  # each weight, and the last cut before its use
    token_wise: set[str] = field(default_factory=set)  # matrices whose input was [B, S, K]
    last_product: tuple[str, Tensor | None, Tensor, Tensor] | None = None  # its matrix, bias, input and output
    uses_before_it: int = 0
    parameter_names: dict[int, str] = field(default_factory=dict)  # by identity
    logits_in_place: float | None = None  # given to the model in place of the head's output


@dataclass
class Call:
    values: Values
    rows: Rows
    start: int = TOKENS
    stop: int = HEAD
    x: Tensor | None = None  # the hidden states at `start`
    live: Container[str] | None = None  # any other weight is zero, as nothing that counts depends on it
    seq: int = 0  # no position reaches this
    cache: Cache | None = None
    dropout_seeds_T: Tensor | None = None
    trace: Trace | None = None
    continues: bool = False  # a sequence in transformers' own cache
    # These change as the call goes on.
    cut: int = TOKENS  # the last that was passed
    layers_begun: int = 0
    router_logits: list[Tensor] = field(default_factory=list)
    attention: list[Any] = field(default_factory=list)  # the `Heads` of each use of ours
    recurs: bool = False  # a convolution or a recurrence of ours was used
    drops: bool = False  # the model asked for dropout
    last_input: tuple[Tensor, object, Tensor] | None = None  # of a product: as given, in what manner, and as rows
    _counts: Counter[Hashable] = field(default_factory=Counter)

    def site(self, kind: str) -> tuple[str, int, int]:
        """Names the next thing of that kind. The name is the same whichever layers are left out."""
        key = kind, self.layers_begun
        self._counts[key] += 1
        return *key, self._counts[key]

    def dropout(self, share: float) -> Dropout | None:
        self.drops |= share > 0
        return dropout_at(self.dropout_seeds_T, share, self.site("dropout"))

    def uses(self, name: str) -> bool:
        """Whether that weight counts in this call."""
        if self.trace:
            self.trace.uses.append((self.cut, name))
        return self.live is None or name in self.live

    def pass_cut(self, cut: int, hidden_states: Any) -> None:
        self.cut = cut
        self.last_input = None
        if self.trace and isinstance(hidden_states, Tensor):
            self.trace.hidden_states[cut] = torch.clone(hidden_states)
        if cut == self.stop:
            raise Reached(hidden_states)


CURRENT: ContextVar[Call | None] = ContextVar("call", default=None)


def current() -> Call:
    call = CURRENT.get()
    assert call
    return call
