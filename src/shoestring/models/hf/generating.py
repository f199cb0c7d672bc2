"""Continuing a sequence with a transformers model. Its layers run in one call, as its cache expects."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shoestring.models.hf.call import Call
from shoestring.models.hf.rows import BatchLayout, rows_of
from shoestring.models.hf.stages import Components, HFStage
from shoestring.models.hf.trial.staging import Staging, continue_with, new_cache
from shoestring.models.stage import Context


@dataclass
class _History:
    ids: list[int] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # that hand the model its cache of those tokens


class WholeBody:
    def __init__(self, staging: Staging, components: Components) -> None:
        self._staging = staging
        self._stage = HFStage(staging, staging.whole, components, drops=False)

    @torch.no_grad()
    def __call__(self, ids_T: Tensor, context: Context) -> Tensor:
        staging = self._staging
        if staging.cache.is_ours:
            return self._stage.forward(ids_T, context)
        assert context.cache
        known: _History = context.cache.hf_state or _History()
        start = int(context.positions_T[0])
        ids = known.ids[:start] + ids_T.tolist()
        is_continued = bool(known.arguments) and start == len(known.ids)  # a recurrent state cannot go back
        arguments = known.arguments
        if not is_continued:
            arguments = new_cache(staging.skeleton) if staging.cache.is_usable else {}
        context.cache.hf_state = _History(known.ids[:start])  # in case this is interrupted
        new_T = ids_T if is_continued else torch.tensor(ids)
        layout = BatchLayout.PADDED if staging.whole.layout is BatchLayout.PACKED else staging.whole.layout
        rows = next(rows_of(torch.arange(len(new_T)), layout))
        call = Call(self._stage.values(context), rows, live=frozenset(staging.whole.weights))
        y_TD = continue_with(staging.skeleton, call, new_T, arguments)
        context.cache.hf_state = _History(ids, arguments)
        return y_TD[-len(ids_T) :] * staging.head.scale
