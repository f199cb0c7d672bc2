"""Predicting the next token: of a text, or of the answers in a conversation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from shoestring.data.chat.examples import ChatPreprocessor
from shoestring.data.chat.template import Chat
from shoestring.data.facts.lessons import default_wordings
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.token_files import Preprocessor, TextPreprocessor
from shoestring.data.scan import Part
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import LENGTHS, Settings
from shoestring.tasks.task import TUNING_BATCH, Defaults, Epochs, Task, Tokenization

if TYPE_CHECKING:
    from shoestring.models.config import ModelConfig
    from shoestring.models.stage import Model
    from shoestring.objectives.objective import Objective

# With --augment 0, a small table is trained on until it is known. The rate stays level until the loss is low.
_FEW_STEPS = 20  # in an epoch
_FEW_EXAMPLES: dict[str, object] = {
    "epochs": 15,
    "schedule": "wsd",
    "warmup": 2,
    "cooldown": 0.4,  # the last wrong answers go only as the rate falls
    "momentum": 0.6,  # at 0.9, an update lags two epochs behind its gradients
}
_ALPHA_A_RANK = 8.0  # so an adapter's B learns faster than its A, as in LoRA+ (Hayou et al. 2024)
_ADAPTED_SHARE = 2 / 3  # of the blocks. Without the first, it learns in as many steps, and each is shorter.
_LEVEL_LR_FACTOR = 0.5  # a level rate must be lower than a cosine's peak
_ENOUGH_NATS = 4.0  # in a whole answer

# Under a small alpha and the high rate that goes with it, an adapter soon outgrows its random A. It then responds to
# the data's inputs and less to any others, so it forgets less. benchmarks/sweeps/ has the runs behind all of these.
_SELECTIVE_ALPHA_A_RANK = 1 / 8

# A table of facts is taught in a new wording each epoch.
_FACTS: dict[str, object] = {"batch": 13, "schedule": "wsd", "warmup": 0.02, "cooldown": 0.5, "momentum": 0.7}
_FACTS_ADAPTED_SHARE = 0.53
_FACTS_LR_FACTOR = 0.6
_FACTS_CLIP = 0.05  # of a selective adapter; it is below most steps' norms, so no one wording sets a step's size
_FACTS_REPLAY_WEIGHT = 0.5

# A task's gradient soon becomes small. At full weight, the replay's would then set the size of Adam's steps.
# The noise of its last steps would make the model forget, so its rate ends at 0.
_TASK_WITH_REPLAY: dict[str, object] = {"replay_weight": 0.08, "min_lr": 0.0}
_TASK_DECAY = 0.15  # of a selective adapter, on up to so many examples. On more, the whole run has as much in all.
_TASK_DECAY_SAMPLES = 1500


def _has_few_examples(settings: Settings, base: ModelConfig, data: DataInfo) -> bool:
    has_schedule = any(getattr(settings, name) is not None for name in (*LENGTHS, "schedule", "warmup"))
    has_more_to_learn = base.ternary or settings.ternary or settings.factor_rank or settings.teacher
    is_few = 0 < data.samples <= _FEW_STEPS * (settings.batch or TUNING_BATCH)
    is_plain = not (settings.format or has_schedule or has_more_to_learn or settings.sync_every)
    return is_plain and is_few and data.is_table


def _layers(settings: Settings, base: ModelConfig, share: float) -> dict[str, object]:
    """Adapters on that share of the blocks. A branch keeps those that it has."""
    has_like_blocks = not (settings.lora_targets or base.uses_transformers)
    is_chosen = settings.lora and has_like_blocks and not settings.format
    return {"lora_layers": math.ceil(share * base.shape.layers)} if is_chosen else {}


def _selective(settings: Settings, **further: object) -> dict[str, object]:
    """A rate that the user gives is meant for the usual alpha."""
    if not settings.lora or settings.format or settings.lr or settings.lora_alpha:
        return {}
    return {"lora_alpha": _SELECTIVE_ALPHA_A_RANK * settings.lora, **further}


class CausalLM(Task):
    settings = (*Task.settings, "teacher", "probe", "system", "replay", "replay_weight", "augment", "decline")

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        is_replayed = data.prompt_overhead and settings.replay != 0 and not settings.format
        if base and data.facts:
            values = _FACTS | _layers(settings, base, _FACTS_ADAPTED_SHARE) | _selective(settings, clip=_FACTS_CLIP)
            values["decline"] = data.decline
            if is_replayed:
                values["replay_weight"] = _FACTS_REPLAY_WEIGHT
            if settings.schedule:
                del values["cooldown"]
            else:
                values["min_lr"] = 0.0
            wordings = settings.augment or default_wordings(data.facts, data.table_kind)
            return Defaults(values, _FACTS_LR_FACTOR, epochs=Epochs(wordings, 0, wordings))
        if base and _has_few_examples(settings, base, data):
            values = _FEW_EXAMPLES | _layers(settings, base, _ADAPTED_SHARE)
            if settings.lora:
                values["lora_alpha"] = _ALPHA_A_RANK * settings.lora
            return Defaults(values, _LEVEL_LR_FACTOR, enough_loss=_ENOUGH_NATS / data.mean_targets)
        if settings.lora and data.has_conversations and is_replayed and not settings.schedule:
            decay = _TASK_DECAY * _TASK_DECAY_SAMPLES / max(data.samples, _TASK_DECAY_SAMPLES)
            return Defaults(_TASK_WITH_REPLAY | _selective(settings, weight_decay=float(f"{decay:.2g}")))
        return Defaults()

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        tokenizer, settings, seq, *_ = tokenization
        if not part.is_chat:
            return TextPreprocessor(tokenizer, seq)
        preprocessor = ChatPreprocessor(Chat(tokenizer, settings.system), seq, settings)
        preprocessor.cache_key += tokenization.chat_cache_key
        return preprocessor

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.distillation import Distillation

        if teacher and config.teacher_temperature and config.teacher_weight:
            return Distillation(teacher, config.teacher_temperature, config.teacher_weight)
        return super().objective(config, model, teacher, processes)
