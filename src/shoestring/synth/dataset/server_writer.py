"""A writer on a server that has OpenAI's chat API, such as Ollama or llama-server."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from shoestring.data.chat.reasoning import without_reasoning
from shoestring.errors import InputError, ShoestringError
from shoestring.extras import need
from shoestring.runs.events import redacted
from shoestring.synth.dataset.units import Ask, Reply, rough_tokens

_KEY = "OPENAI_API_KEY"
_AT_ONCE = 4  # requests
_RETRIES = 5  # by the library: after a lost connection, 408, 409, 429 and 5xx, heeding Retry-After
_THINKING_TOKENS = 4096
_JOINER = "\u2060"  # invisible
# A server finds its control tokens in the messages' text too. They look like <|im_end|>, </s> or [INST].
_CONTROL = re.compile(r"<(?=[^\s<>]{1,60}>)|\[(?=/?[A-Z_]{2,30}\])")
_KEPT = "What is written so far is kept, and the same command goes on."


def without_controls(text: str) -> str:
    return _CONTROL.sub(rf"\g<0>{_JOINER}", text)


class ServerWriter:
    def __init__(self, model: str, url: str, seed: int) -> None:
        if not re.match(r"https?://[^/\s]", url):
            raise InputError(f"--writer-url {url} is no address.\nGive one such as http://localhost:11434/v1.")
        self.name = model
        self._url = redacted(url)
        self._seed = seed
        self._openai = need("openai", "--writer-url")
        self._client = self._openai.OpenAI(base_url=url, api_key=os.environ.get(_KEY) or "none", max_retries=_RETRIES)
        self._refused = set[str]()  # parameters that this model does not take
        self._thinks = False

    def _parameters(self, ask: Ask) -> dict[str, Any]:
        # Ollama heeds only the old name of the limit, and OpenAI's reasoning models take only the new one.
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        parameters: dict[str, Any] = {
            limit: ask.max_tokens + (_THINKING_TOKENS if self._thinks else 0),
            "temperature": ask.temperature,
            "seed": self._seed + ask.seed,
        }
        if ask.schema:
            parameters["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": ask.schema}}
        return {name: value for name, value in parameters.items() if name not in self._refused}

    def _error(self, error: Any) -> ShoestringError:
        key = os.environ.get(_KEY)
        said = str(error).replace(key, "***") if key else str(error)
        status = getattr(error, "status_code", None)
        if status in (401, 403):
            return InputError(f"{self._url} refuses the key: {said}\nPut the right one in the variable {_KEY}.")
        if status is None:
            return InputError(f"cannot reach {self._url}: {said}\nStart the server, or correct --writer-url. {_KEPT}")
        if status in (408, 409, 429) or status >= 500:
            return ShoestringError(f"{self._url} still fails after {_RETRIES} retries: {said}\n{_KEPT}")
        fix = "Check the model's name, and that the address ends as the server wants it, most often in /v1."
        return InputError(f"{self._url} refuses to write with {self.name}: {said}\n{fix}")

    def _reply(self, ask: Ask) -> Reply:
        messages = [each | {"content": without_controls(each["content"])} for each in ask.messages]
        had_room_to_think = self._thinks
        parameters = self._parameters(ask)
        try:
            completion = self._client.chat.completions.create(model=self.name, messages=messages, **parameters)
        except self._openai.BadRequestError as error:
            if error.code == "context_length_exceeded" or error.type == "exceed_context_size_error":
                return Reply(is_too_long=True)
            if error.param not in parameters:
                raise self._error(error) from None
            self._refused.add(error.param)
            return self._reply(ask)
        except self._openai.APIError as error:
            raise self._error(error) from None
        if not (choices := getattr(completion, "choices", None)):
            raise InputError(f"{self._url} does not answer as OpenAI's API does.\nMost often the address ends in /v1.")
        content = choices[0].message.content or ""
        is_thinking = "<think>" in content and "</think>" not in content
        text = "" if is_thinking else without_reasoning(content).replace(_JOINER, "")
        is_cut = choices[0].finish_reason == "length"
        if is_cut and not text and not had_room_to_think:  # its reasoning has taken all the tokens
            self._thinks = True
            return self._reply(ask)
        return Reply("" if choices[0].finish_reason == "content_filter" else text, is_cut)

    def replies(self, asks: Sequence[Ask]) -> Iterator[tuple[int, Reply]]:
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            futures = {pool.submit(self._reply, ask): index for index, ask in enumerate(asks)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def seconds_per_token(self, sample: Ask) -> float:
        self._reply(sample._replace(max_tokens=1))  # the server may have to load the model
        began = time.monotonic()
        reply = self._reply(sample._replace(max_tokens=min(sample.max_tokens, 32)))
        return (time.monotonic() - began) / (8 + rough_tokens(reply.text)) / 2

    def close(self) -> None:
        self._client.close()
