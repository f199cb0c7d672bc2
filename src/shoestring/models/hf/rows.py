"""How a micro-batch's samples are shown to transformers. Shapes: T = tokens, B = rows, S = their length."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shoestring.kernels.device import here


class BatchLayout(enum.Enum):
    """The fastest first. A stage takes the first in which it computes what transformers does."""

    PACKED = "end to end in one row, with our attention and recurrences"
    PADDED = "a row each, with our recurrences"
    SINGLE = "one at a time, in transformers' own code"


@dataclass(frozen=True)
class Rows:
    """The tokens of one call of the model."""

    layout: BatchLayout
    tokens: slice  # of the micro-batch
    positions_T: Tensor
    shape: tuple[int, int]
    places_T: Tensor | None = None  # among the B S, if there is padding

    def spread(self, x_T: Tensor, padding: int = 0) -> Tensor:
        """From [T, ...] to [B, S, ...]."""
        if self.places_T is not None:
            padded = x_T.new_full((self.shape[0] * self.shape[1], *x_T.shape[1:]), padding)
            x_T = padded.index_copy_(0, self.places_T.to(x_T.device), x_T)
        return torch.unflatten(x_T, 0, self.shape)

    def gather(self, x_BS: Tensor) -> Tensor:
        """From [B, S, ...] to [T, ...]."""
        flat = x_BS.flatten(0, 1)
        return flat if self.places_T is None else flat.index_select(0, self.places_T.to(flat.device))

    def model_inputs(self, ids_T: Tensor, pad_id: int) -> dict[str, Tensor]:
        inputs = {"input_ids": self.spread(ids_T, pad_id), "attention_mask": self.spread(torch.ones_like(ids_T))}
        if self.layout is BatchLayout.PACKED:
            inputs["position_ids"] = self.positions_T[None].clone()
        return {name: here(value) for name, value in inputs.items()}


def rows_of(positions_T: Tensor, layout: BatchLayout) -> Iterator[Rows]:
    everything = slice(0, len(positions_T))
    if layout is BatchLayout.PACKED:
        yield Rows(layout, everything, positions_T, (1, len(positions_T)))
        return
    samples_T = (positions_T == 0).cumsum(0) - 1
    lengths = samples_T.bincount().tolist()
    if layout is BatchLayout.SINGLE:
        start = 0
        for length in lengths:
            tokens = slice(start, start := start + length)
            yield Rows(layout, tokens, positions_T[tokens], (1, length))
    elif len(lengths) == 1:
        yield Rows(layout, everything, positions_T, (1, lengths[0]))
    else:
        longest = max(lengths) + (max(lengths) == len(lengths))  # so that no model's [S, B] looks like [B, S]
        yield Rows(layout, everything, positions_T, (len(lengths), longest), samples_T * longest + positions_T)
