"""Registers the model type `shoestring` with lm-eval. As a program, it is lm-eval's command with that type added.

python -m shoestring.lm_eval --model shoestring --model_args pretrained=runs/faq --tasks arc_easy
"""

import contextlib
import itertools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  # it registers its own types only while the registry is empty
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from shoestring.data.chat.template import Chat
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.inference.answering import generate_all
from shoestring.inference.likelihood import Continued, Likelihood, score_continuations
from shoestring.inference.loading import LoadedModel, packed_if_faster
from shoestring.inference.sampling import Sampling
from shoestring.models.saved import open_saved
from shoestring.planning.execution import computing
from shoestring.settings.schema import Settings, StrPath

__all__ = ["ShoestringLM"]
_MAX_TOKENS = 256  # as for lm-eval's own models


@register_model("shoestring")
class ShoestringLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is any MODEL. The budget decides the batch, so lm-eval's batch size and device are not used."""

    def __init__(
        self,
        pretrained: StrPath,
        *,
        checkpoint: str | int | None = None,
        memory: str | int | None = None,
        threads: int | None = None,
        seq: int | None = None,
        base_bits: int | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        settings = Settings.parse({"memory": memory, "threads": threads, "seq": seq, "base_bits": base_bits})
        self._threads = threads
        self._name = os.fspath(pretrained)
        with contextlib.ExitStack() as stack, computing(threads):
            saved = stack.enter_context(open_saved(self._name, None if checkpoint is None else str(checkpoint)))
            if not saved.config.generates:
                raise InputError(f"{self._name} writes no text.\nGive a language model.")
            self._opened = LoadedModel(
                packed_if_faster(saved, base_bits) if base_bits else saved, settings, None, stack
            )
            weakref.finalize(self, stack.pop_all().close)
        self._tokenizer = saved.tokenizer
        self._chat = Chat(saved.tokenizer)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.controls.get(self._tokenizer.config.get("bos_token", ""), self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._chat.source if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self._chat.render(chat_history, asking=add_generation_prompt)
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"].strip()  # the model goes on with this answer
        return text[: text.rindex(begun) + len(begun)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._chat.encode(string)
        start = self._tokenizer.start
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def _score(self, pairs: Sequence[Continued]) -> list[Likelihood]:
        with computing(self._threads), Display() as display:
            self._opened.runner.follow(self._opened.runner.plan)
            return score_continuations(self._opened.runner, pairs, display.progress)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return list(self._score([Continued(context, ids) for _, context, ids in requests]))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Continued]:
            ids = self.tok_encode(text, add_special_tokens=False)
            each = get_rolling_token_windows(ids, self.prefix_token_id, self._opened.seq, context_len=1)
            return [Continued(*make_disjoint_window(window)) for window in each]

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._score([window for text in texts for window in text]))
        return [sum(score.log_prob for score in itertools.islice(scores, len(text))) for text in texts]

    def _generate(self, contexts: dict[int, str], options: dict[str, Any]) -> dict[int, str]:
        until = options.get("until") or []
        until = [until] if isinstance(until, str) else until
        most = min(options.get("max_gen_toks", _MAX_TOKENS), self._opened.seq // 2)
        asked = {key: options.get(key) for key in ("temperature", "top_k", "top_p")}
        is_greedy = options.get("do_sample") is False or not asked["temperature"]
        sampling = Sampling.parse({"max_tokens": most} | ({"temperature": 0} if is_greedy else asked))
        room = self._opened.seq - most
        prompts = {key: self.tok_encode(text)[-room:] or [self.prefix_token_id] for key, text in contexts.items()}

        def is_enough(_key: int, ids: list[int]) -> bool:
            return any(stop in self._tokenizer.decode(ids) for stop in until if stop)

        answers = {}
        with computing(self._threads), Display() as display:
            size = self._tokenizer.size
            for key, ids, _ in generate_all(self._opened, size, prompts, sampling, self._chat.stop_ids, is_enough):
                text = self._tokenizer.decode(ids)
                answers[key] = min([text, *(text.partition(stop)[0] for stop in until if stop)], key=len)
                display.progress("Answering", len(answers), len(prompts))
        return answers

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        answers: dict[int, str] = {}
        for options, group in itertools.groupby(enumerate(requests), key=lambda pair: pair[1].args[1]):
            answers |= self._generate({index: request.args[0] for index, request in group}, options)
        return [answers[index] for index in range(len(requests))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
