"""Registers the model type `shoestring` with lm-eval. As a program, it is lm-eval's command with that type added.

python -m shoestring.lm_eval --model shoestring --model_args pretrained=runs/faq --tasks arc_easy
"""

import itertools
import os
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
from shoestring.inference.generator import Request
from shoestring.inference.likelihood import Continued, Likelihood, length_for, score_continuations
from shoestring.inference.loading import LoadedModel
from shoestring.inference.sampling import Sampling, before_stop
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
        step = None if checkpoint is None else str(checkpoint)
        self._loaded = LoadedModel(os.fspath(pretrained), settings, checkpoint=step)
        if not self._loaded.saved.config.generates:
            raise InputError(f"{pretrained} writes no text.\nGive a language model.")
        self._tokenizer = self._loaded.saved.tokenizer
        self._chat = Chat(self._tokenizer)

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
        with self._loaded.running(length_for(self._loaded, pairs)) as runner, Display() as display:
            return score_continuations(runner, pairs, display.progress)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return list(self._score([Continued(context, ids) for _, context, ids in requests]))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Continued]:
            ids = self.tok_encode(text, add_special_tokens=False)
            each = get_rolling_token_windows(ids, self.prefix_token_id, self._loaded.max_seq_len, context_len=1)
            return [Continued(*make_disjoint_window(window)) for window in each]

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._score([window for text in texts for window in text]))
        return [sum(score.log_prob for score in itertools.islice(scores, len(text))) for text in texts]

    def _request(self, key: int, context: str, options: dict[str, Any]) -> Request:
        until = options.get("until") or []
        most = min(options.get("max_gen_toks", _MAX_TOKENS), self._loaded.max_seq_len // 2)
        asked = {name: options.get(name) for name in ("temperature", "top_k", "top_p")}
        if options.get("do_sample") is False or not asked["temperature"]:
            asked = {"temperature": 0}
        stop = until if isinstance(until, str) else list(filter(None, until))
        prompt = self.tok_encode(context)[most - self._loaded.max_seq_len :] or [self.prefix_token_id]
        sampling = Sampling.parse({"max_tokens": most, "stop": stop, "seed": 0} | asked)
        return Request(prompt, sampling, self._chat.stop_ids, key)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts: dict[int, str] = {}
        with Display() as display:
            for answer in self._loaded.generate([self._request(key, *each.args) for key, each in enumerate(requests)]):
                text = self._tokenizer.decode(answer.ids)  # with its first space, as lm-eval's own models give it
                texts[answer.index] = before_stop(text, answer.request.sampling.stop)
                display.progress("Answering", len(texts), len(requests))
        return [texts[key] for key in range(len(requests))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
