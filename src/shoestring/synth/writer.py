"""A model that writes text for a run, within the run's budget."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.sampling.batches import Batch, Sample
from shoestring.inference.generator import Answer, Request
from shoestring.inference.loading import LoadedModel
from shoestring.inference.sampling import Sampling

_QUESTION_TOKENS = 24
_TOP_TOKENS = 32
_SCORED_AT_ONCE = 64  # samples
_CHUNK = 64  # tokens whose logits exist at once


class Writer:
    def __init__(self, loaded: LoadedModel, progress: OnProgress) -> None:
        self._loaded = loaded
        self._progress = progress
        self.tokenizer = loaded.saved.tokenizer
        self.chat = Chat(self.tokenizer)

    def write(self, what: str, prompts: Sequence[list[int]], sampling: Sampling) -> list[Answer | None]:
        """An answer to each prompt, or None if the model's context has no room for one."""
        limit = self._loaded.max_seq_len - sampling.max_tokens
        fitting = [index for index, prompt in enumerate(prompts) if len(prompt) <= limit]
        requests = [Request(prompts[index], sampling, self.chat.stop_ids, key=index) for index in fitting]
        answers: list[Answer | None] = [None for _ in prompts]
        self._progress(what, 0, len(requests))
        for count, answer in enumerate(self._loaded.generate(requests), 1):
            answers[fitting[answer.index]] = answer
            self._progress(what, count, len(requests))
        return answers

    def continue_texts(self, what: str, texts: Sequence[str], seed: int, before: Sequence[int] = ()) -> list[str]:
        """Sample the rest of a question after each text. It is plain text, unless those tokens come `before` it."""
        sampling = Sampling(max_tokens=_QUESTION_TOKENS, temperature=1, seed=seed, stop=("\n", "?"))
        prompts = [[*(before or self.tokenizer.start), *ids] for ids in self.tokenizer.encode_all(texts)]
        return [self.tokenizer.decode(answer.ids) if answer else "" for answer in self.write(what, prompts, sampling)]

    @torch.no_grad()
    def with_top_tokens(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        """Each sample with the model's likeliest tokens at each of its targets, and their log-probabilities."""
        for start in range(0, len(samples), _SCORED_AT_ONCE):
            self._progress("Scoring the replay", start, len(samples))
            batch = Batch(samples[start : start + _SCORED_AT_ONCE])
            scored = {}
            with self._loaded.running(max(len(sample.ids_S) for sample in samples)) as runner:
                head = runner.model.head
                for part in runner.at_head(batch, None):
                    chunks = part.hidden_states_TD[part.targets_T >= 0].split(_CHUNK)
                    tops = [head(x, part.context).log_softmax(1).topk(min(_TOP_TOKENS, head.outputs)) for x in chunks]
                    ends = np.cumsum([len(Batch([sample]).targets) for sample in part.packed.samples])[:-1]
                    log_probs = np.split(torch.cat([top.values for top in tops]).numpy(), ends)
                    ids = np.split(torch.cat([top.indices for top in tops]).int().numpy(), ends)
                    for sample, *own in zip(part.packed.samples, ids, log_probs, strict=True):
                        scored[id(sample)] = sample.with_extras(top_ids=own[0], top_log_probs=own[1])
            yield from (scored[id(sample)] for sample in batch)
