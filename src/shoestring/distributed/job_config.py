"""All that decides a job, in a form that can be changed field by field and sent to another process."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from shoestring.distributed.compression import compressor_for
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.stage import Model
from shoestring.nn.activations import InputCodec, Int8Codec
from shoestring.objectives.cross_entropy import CrossEntropy
from shoestring.objectives.distillation import TEACHER, Distillation, Teacher
from shoestring.objectives.grpo import GRPO
from shoestring.objectives.objective import Objective
from shoestring.objectives.preferences import DPO, KTO, ORPO
from shoestring.planning.plan import Job
from shoestring.planning.sharing import World
from shoestring.settings.recipe import Recipe

_PREFERENCES: dict[str, Callable[[float], Objective]] = {"dpo": DPO, "orpo": ORPO, "kto": KTO}


@dataclass(frozen=True)
class JobConfig:
    recipe: Recipe
    config: ModelConfig
    precision: str
    ramp: int  # steps over which ternary rounding is blended in
    seq: int  # no sample is longer
    fill: float = 1.0  # the mean length of a sample, as a share of that
    recomputes: bool = False
    world: World = field(default_factory=World)
    distilled_from: Teacher | None = None
    shared_prefix: int = 0
    revisited_samples: int = 0
    last_step: int = 0

    @functools.cached_property
    def job(self) -> Job:
        recipe = self.recipe
        model = build_model(self.config, self.precision, self.ramp, recipe.weight_bits, recipe.init_std)
        if recipe.feedback:
            model = model.sharing_prefixes()
        return Job(
            model,
            recipe.optimizer_config,
            recipe.sequences,
            self.seq,
            self.fill,
            Int8Codec(model.width) if recipe.activation_bits == 8 else InputCodec(),
            recipe.seed,
            self.recomputes,
            self.world,
            compressor_for(recipe.compression_config) if recipe.compression_config else None,
            self._objective(model),
            self.shared_prefix if model.shares_prefixes else 0,
            self.revisited_samples,
            recipe.sync_every,
            self.last_step,
        )

    def _objective(self, model: Model) -> Objective:
        if feedback := self.recipe.feedback:
            if feedback.group:
                return GRPO(model, feedback.group, self.world.size)
            return _PREFERENCES[feedback.kind](cast(float, feedback.beta))
        teacher = self.distilled_from
        if teacher is None:
            return CrossEntropy()
        frozen = build_model(teacher.config, self.precision, weight_bits=self.recipe.teacher_bits, prefix=TEACHER)
        return Distillation(frozen, teacher.temperature, teacher.weight)
