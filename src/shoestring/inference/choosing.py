"""Holding a reply to one of a few choices, without the model's bias towards some of them.

A small model names the same label for nearly every text. So the bias is measured on texts that stand for each choice
equally often, and is taken off the logits (as in Zhao et al. 2021). Shapes: V = vocabulary, B = branches of a fork.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from shoestring.inference.generator import Request
from shoestring.inference.sampling import Sampling

Ids = tuple[int, ...]


class Choices:
    def __init__(self, choices: Sequence[Sequence[int]], stop_id: int) -> None:
        self._paths = [(*ids, stop_id) for ids in choices]
        self._stop_id = stop_id
        following = defaultdict[Ids, set[int]](set)
        for path in self._paths:
            for length, token in enumerate(path):
                following[path[:length]].add(token)
        self._branches = {start: sorted(tokens) for start, tokens in following.items()}
        self._bias: dict[Ids, Tensor] = {}

    def _request(self, prompt: list[int], pick: Callable[[Sequence[int], Tensor], int]) -> Request:
        sampling = Sampling(max_tokens=max(map(len, self._paths)), temperature=0)
        return Request(prompt, sampling, (self._stop_id,), pick=pick)

    def calibrate(self, prompts: Sequence[list[int]], generate: Callable[[list[Request]], Iterable[object]]) -> None:
        """`prompts` has one for each choice, to which that choice is the right reply."""
        seen = defaultdict[Ids, defaultdict[int, list[Tensor]]](lambda: defaultdict(list))

        def follower(path: Ids) -> Callable[[Sequence[int], Tensor], int]:
            def follow(ids: Sequence[int], logits_V: Tensor) -> int:
                seen[tuple(ids)][path[len(ids)]].append(logits_V[self._branches[tuple(ids)]].log_softmax(0))
                return path[len(ids)]

            return follow

        list(generate([self._request(p, follower(path)) for p, path in zip(prompts, self._paths, strict=True)]))
        for start, by_branch in seen.items():
            self._bias[start] = torch.stack([torch.stack(each).mean(0) for each in by_branch.values()]).mean(0)

    def _likeliest(self, ids: Sequence[int], logits_V: Tensor) -> int:
        branches = self._branches[tuple(ids)]
        scores_B = logits_V[branches] - self._bias.get(tuple(ids), 0)
        return branches[int(scores_B.argmax())]

    def request(self, prompt: list[int]) -> Request:
        return self._request(prompt, self._likeliest)
