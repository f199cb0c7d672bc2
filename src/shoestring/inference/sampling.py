"""Choosing the next token, and turning tokens into text up to a stop string. Shapes: V = vocabulary."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.settings.declaration import Checked
from shoestring.settings.values import Amount, Natural, Positive, Rate, Text, as_list

_OF_TRANSFORMERS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # what a model's settings leave unsaid
_DECODED_BEFORE = 8  # tokens of the prompt; they decide whether the first new one has a space


class Sampling(Checked):
    max_tokens: Positive = 200
    temperature: Amount = 0.8
    top_k: Natural = 0
    top_p: Annotated[Rate, Field(le=1)] = 0.95
    min_p: Annotated[Amount, Field(le=1)] = 0
    repetition_penalty: Rate = 1
    seed: Natural | None = None
    stop: Annotated[tuple[Text, ...], BeforeValidator(as_list)] = ()

    @classmethod
    def of_model(cls, own: Mapping[str, float], given: Mapping[str, object]) -> Self:
        """The options that were given, over the model's own settings. To ask for temperature 0 is to ask for greedy."""
        asked = cls.parse(given).model_dump(exclude_unset=True)
        values: dict[str, object] = dict(_OF_TRANSFORMERS) if own.get("temperature", bool(own)) else {}
        for name, value in own.items() if asked.get("temperature") != 0 else ():
            with contextlib.suppress(InputError):  # such as a top_k of -1, which means none
                values[name] = getattr(cls.parse({name: value}), name)
        return cls.parse(values | asked)


def _penalized(logits_V: Tensor, seen: Sequence[int], penalty: float) -> Tensor:
    ids = torch.tensor(seen)
    values = logits_V[ids]
    return logits_V.index_put((ids,), torch.where(values < 0, values * penalty, values / penalty))


def _allowed(weights_V: Tensor, sampling: Sampling) -> np.ndarray:
    """The tokens that top-k, top-p and min-p leave. The likeliest has the weight 1."""
    weights = weights_V.numpy()
    if sampling.top_k:
        ids = weights_V.topk(min(sampling.top_k, len(weights))).indices.numpy()
        total = weights[ids].sum()
    elif sampling.top_p < 1:
        # All the tokens below this weight hold less than top-p leaves out, so they need no sorting.
        total = weights.sum()
        ids = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
        ids = ids[np.argsort(-weights[ids])]
    else:
        return np.flatnonzero(weights >= sampling.min_p)
    before = np.cumsum(weights[ids]) - weights[ids]
    allowed: np.ndarray = ids[(before < sampling.top_p * total) & (weights[ids] >= sampling.min_p)]
    return allowed


def sampler(logits_V: Tensor, sampling: Sampling, seen: Sequence[int] = ()) -> Callable[[torch.Generator], int]:
    """In transformers' order: the penalty on the tokens `seen`, the temperature, top-k, top-p and min-p."""
    if seen and sampling.repetition_penalty != 1:
        logits_V = _penalized(logits_V, seen, sampling.repetition_penalty)
    if sampling.temperature == 0:
        likeliest = int(logits_V.numpy().argmax())
        return lambda _: likeliest
    weights_V = (logits_V - logits_V.max()).double().div_(sampling.temperature).exp_()
    ids = _allowed(weights_V, sampling)
    sums = np.cumsum(weights_V.numpy()[ids])

    def draw(generator: torch.Generator) -> int:
        share = 1 - float(torch.rand((), generator=generator, dtype=torch.float64))
        return int(ids[np.searchsorted(sums, share * sums[-1])])

    return draw


def before_stop(text: str, stops: Sequence[str]) -> str:
    return min((text.partition(stop)[0] for stop in stops), key=len, default=text)


def as_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int], stops: Sequence[str] = ()) -> Iterator[str]:
    """Yield text as soon as its characters are whole, and too far back to be the start of a stop string."""
    decode = tokenizer.stream_decoder()
    for token in prompt[-_DECODED_BEFORE:]:
        decode(token)
    held_back = max(map(len, stops), default=1) - 1
    text = ""
    undecoded: list[int] = []  # the start of a character
    for token in tokens:
        new = decode(token) or ""
        undecoded = [] if new else [*undecoded, token]
        text += new
        if before_stop(text, stops) != text:
            break
        if (ready := len(text) - held_back) > 0:
            yield text[:ready]
            text = text[ready:]
    if text := before_stop(text + tokenizer.decode(undecoded), stops):
        yield text
