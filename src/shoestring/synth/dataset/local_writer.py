"""A writer that runs in our own generator."""

import time
from collections.abc import Iterator, Sequence

from shoestring.data.chat.reasoning import without_reasoning
from shoestring.data.chat.template import Chat
from shoestring.data.readers.records import BadRecord, Message
from shoestring.errors import InputError
from shoestring.inference.choosing import Choices
from shoestring.inference.comparing import FEWEST_SLOTS
from shoestring.inference.generator import Request
from shoestring.inference.loading import LoadedModel
from shoestring.inference.sampling import Sampling
from shoestring.randomness import derive_seed
from shoestring.settings.schema import Settings
from shoestring.synth.dataset.units import Ask, Label, Reply

_WORK_BYTES = 30_000_000  # for the units that are being written
_TIMED_TOKENS = 64
_WRITING_TO_READING = 1.5  # a token costs about that much more in a mix of both than in a prompt


class LocalWriter:
    def __init__(self, model: str, settings: Settings) -> None:
        self.name = model
        self._seed = settings.seed or 0
        self._loaded = LoadedModel(model, settings, packs_from=0, slots=FEWEST_SLOTS, work_bytes=_WORK_BYTES)
        saved = self._loaded.saved
        if not (saved.config.generates and saved.tokenizer.config.get("chat_template")):
            self.close()
            raise InputError(
                f"{model} is no chat model, so it cannot follow a request to write.\n"
                "Give --writer one, such as HuggingFaceTB/SmolLM2-1.7B-Instruct."
            )
        self._chat = Chat(saved.tokenizer)
        self._choices: Choices | None = None  # a command has one list of labels

    def _prompt(self, messages: list[Message]) -> list[int]:
        try:
            return self._chat.prompt(messages)
        except BadRecord:  # its template takes no system prompt
            system, first, *rest = messages
            return self._chat.prompt([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest])

    def _choices_of(self, labels: Sequence[Label]) -> Choices:
        if not self._choices:
            tokenizer = self._loaded.saved.tokenizer
            names = tokenizer.encode_all([label.name for label in labels])
            self._choices = Choices(names, tokenizer.controls[self._chat.turn_end])
            prompts = [self._prompt(label.typical) for label in labels]
            if max(map(len, prompts)) + max(map(len, names)) < self._loaded.max_seq_len:
                self._choices.calibrate(prompts, self._loaded.generate)
        return self._choices

    def _request(self, ask: Ask, prompt: list[int]) -> Request:
        if ask.labels:
            return self._choices_of(ask.labels).request(prompt)
        sampling = Sampling(max_tokens=ask.max_tokens, temperature=ask.temperature, seed=self._seed)
        return Request(prompt, sampling, self._chat.stop_ids, key=derive_seed(ask.seed, prompt))

    def replies(self, asks: Sequence[Ask]) -> Iterator[tuple[int, Reply]]:
        requests = {}
        for index, ask in enumerate(asks):
            prompt = self._prompt(ask.messages)
            if len(prompt) >= self._loaded.max_seq_len:
                yield index, Reply(is_too_long=True)
            else:
                requests[index] = self._request(ask, prompt)
        indices = list(requests)
        for answer in self._loaded.generate(list(requests.values())):
            yield indices[answer.index], Reply(without_reasoning(answer.text), answer.finish_reason == "length")

    def seconds_per_token(self, sample: Ask) -> float:
        prompt = self._prompt(sample.messages)[: min(_TIMED_TOKENS, self._loaded.max_seq_len - 1)]
        for tokens in (prompt[:1], prompt):  # the first reads the weights
            began = time.monotonic()
            list(self._loaded.generate([Request(tokens, Sampling(max_tokens=1, temperature=0), ())]))
        return _WRITING_TO_READING * (time.monotonic() - began) / len(prompt)

    def close(self) -> None:
        self._loaded.close()
