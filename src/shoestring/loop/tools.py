"""Stopping cleanly, and looking at a model without disturbing it."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Self

import torch
from torch import nn

from shoestring.system.signals import StopRequest


class CleanStop:
    """Within it, Ctrl-C, SIGTERM and SIGHUP only set `requested`, so that the loop can save.

    A second Ctrl-C raises `shoestring.Interrupted` at once, and so does SIGTERM after 14 seconds.
    """

    def __init__(self) -> None:
        self._request = StopRequest()
        self._stack = contextlib.ExitStack()

    @property
    def requested(self) -> bool:
        return self._request.number is not None

    @property
    def exit_code(self) -> int:
        """128 plus the signal's number, or 0."""
        return 128 + self._request.number if self._request.number else 0

    def __enter__(self) -> Self:
        self._stack.enter_context(self._request.listening())
        self._stack.enter_context(self._request.deferred())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@torch.no_grad()
def probe(model: nn.Module, ids: Sequence[int], max_tokens: int = 40, stops: Collection[int] = ()) -> list[int]:
    """The greedy continuation by a model from [1, tokens] ids to logits, or to an object that has `logits`.

    Each module's mode and the random state are left as they were.
    """
    modes = {module: module.training for module in model.modules()}
    device = next(model.parameters()).device
    tokens = list(ids)
    try:
        model.eval()
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for _ in range(max_tokens):
                output = model(torch.tensor([tokens], device=device))
                if (token := int(getattr(output, "logits", output)[0, -1].argmax())) in stops:
                    break
                tokens.append(token)
    finally:
        for module, mode in modes.items():
            module.training = mode
    return tokens[len(ids) :]
