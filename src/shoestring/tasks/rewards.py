"""Learning from rewards, with GRPO. In a file of tokens, a prompt is followed by its record's JSON, a byte a word."""

from __future__ import annotations

import itertools
import json
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoestring.data.chat.examples import ChatPreprocessor, Examples
from shoestring.data.chat.paired_examples import PairedExamples, as_example
from shoestring.data.chat.template import Chat
from shoestring.data.readers.records import Conversation
from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import Part
from shoestring.errors import InputError
from shoestring.settings.rewards import BUILT_IN
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import Settings
from shoestring.settings.units import counted
from shoestring.tasks.post_training import PostTraining
from shoestring.tasks.reward_functions import Rewards
from shoestring.tasks.task import Defaults, ModelInTraining, Tokenization

if TYPE_CHECKING:
    from shoestring.models.config import ModelConfig
    from shoestring.models.stage import Model
    from shoestring.objectives.grpo import Rollout
    from shoestring.objectives.objective import Objective, PreparedBatch

_NOTED_TIMES = 20  # in a run, a group's best and worst answers are noted in its events
_PATIENCE = 10  # steps that a run may begin with and have no gradient
_VALIDATED_AT_ONCE = 256


class Prompts(PairedExamples):
    def __init__(self, path: Path, seq: int, max_tokens: int) -> None:
        super().__init__(path, seq, skips=True)
        self.overlong = self.overlong._replace(wanted=self.overlong.wanted + max_tokens)
        self.longest = min(seq, self.longest + max_tokens)
        self.tokens = int(np.minimum(self.lengths_R + max_tokens // 3, seq).sum())  # a guess at the answers' length

    def sample(self, index: int, key: int = 0) -> Sample:
        words, record = self.examples(index)
        ids_S = words[:-1].astype(np.int64)
        return Sample(ids_S, np.full_like(ids_S, IGNORED)).with_extras(
            record=record.astype(np.uint8).tobytes().decode()
        )


class PromptPreprocessor(ChatPreprocessor):
    def __init__(self, chat: Chat, tokenization: Tokenization) -> None:
        super().__init__(chat, tokenization.seq, tokenization.settings)
        self._max_tokens = tokenization.settings.max_tokens or 0
        self.cache_key += ("grpo",)

    def words(self, conversation: Conversation) -> list[int]:
        record = json.dumps(json.loads(conversation.as_json()) | {"place": conversation.place})
        prompt = self._chat.prompt(conversation.messages, conversation.tools)
        return as_example([*prompt, 0]) + as_example(record.encode())

    def open(self, path: Path) -> Examples:
        return Prompts(path, self._seq, self._max_tokens)


def _continued(prompt: Sample, ids: list[int]) -> Sample:
    sample = Sample.of(np.concatenate([prompt.ids_S, ids]))
    sample.targets_S[: len(prompt.ids_S) - 1] = IGNORED
    return sample


class GRPOTask(PostTraining):
    records = "prompts"
    settings = (*PostTraining.settings, "reward", "group", "max_tokens")
    max_warmup = 10

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        """A reward's gradient is mostly noise, so the rate must be low. It then stays level as long as it can."""
        return Defaults({"batch": 4, "schedule": "wsd"} if base else {"schedule": "wsd"}, lr_factor=1 / 12)

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        if not config.reward:
            raise InputError(
                f"--objective grpo needs a reward.\nAdd --reward with {', '.join(BUILT_IN)} or FILE.py:FUNCTION."
            )
        super().check(config, model, base)

    def load(self, config: RunConfig) -> None:
        self._rewards = Rewards(config.reward or ())

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        return PromptPreprocessor(self.chat(part, tokenization), tokenization)

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.grpo import GRPO

        return GRPO(model, processes)

    def rollouts(self, prompts: Batch, model: ModelInTraining, group: int, temperature: float) -> list[list[Rollout]]:
        """Sample and score that many answers to each prompt."""
        from shoestring.objectives.grpo import Rollout

        config = model.config
        assert config.max_tokens
        assert config.steps
        repeated = [prompt.ids_S.tolist() for prompt in prompts for _ in range(group)]
        answers = model.sample(repeated, config.max_tokens, temperature)
        is_noted = temperature and (model.step - 1) % math.ceil(config.steps / _NOTED_TIMES) == 0
        groups = []
        for number, prompt in enumerate(prompts):
            ids, texts = zip(*answers[number * group : (number + 1) * group], strict=True)
            record = json.loads(prompt.extras["record"])
            rewards = self._rewards.of(record, list(texts), list(ids), model.step)
            groups.append([Rollout(_continued(prompt, own), reward) for own, reward in zip(ids, rewards, strict=True)])
            if is_noted and number == 0:
                for reward, text in dict.fromkeys(pick(zip(rewards, texts, strict=True)) for pick in (max, min)):
                    model.note("sample", prompt=record["messages"][-1]["content"], text=text, reward=f"{reward:g}")
        return groups

    def prepare(self, batch: Batch, model: ModelInTraining) -> PreparedBatch:
        from shoestring.objectives.grpo import GRPO

        objective = model.runner.objective
        assert isinstance(objective, GRPO)
        prepared = objective.with_advantages(self.rollouts(batch, model, model.config.group or 1, temperature=1.0))
        if not (prepared.batch or model.updates) and model.step >= min(_PATIENCE, model.config.steps or 0):
            raise InputError(
                f"in {counted(model.step, 'step')}, all the answers to each prompt got the same reward (last "
                f"{prepared.measures['reward']:g} on average), so there is nothing to learn from.\n"
                "Fine-tune on some right answers first, and give that run as --from. Or use a reward that gives "
                "partial credit, or raise --max-tokens if the answers are cut off."
            )
        return prepared

    def validate(self, batches: Iterable[Batch], model: ModelInTraining) -> dict[str, float]:
        """The mean reward of greedy answers."""
        prompts = itertools.chain.from_iterable(batches)
        rewards = []
        while some := Batch(itertools.islice(prompts, _VALIDATED_AT_ONCE)):
            rewards += [rollout.reward for (rollout,) in self.rollouts(some, model, 1, temperature=0)]
        return {"val_loss": -statistics.fmean(rewards), "val_reward": statistics.fmean(rewards)}
