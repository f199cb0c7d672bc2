"""All that decides a job, in a form that can be changed field by field and sent to another process."""

import functools
from dataclasses import dataclass, field

from shoestring.engine.compression import compressor_for
from shoestring.engine.plan import Job
from shoestring.engine.sharing import Seat
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.stage import TEACHER
from shoestring.models.teaching import Teaching, taught
from shoestring.nn.activations import InputCodec, Int8Codec
from shoestring.settings.recipe import Recipe


@dataclass(frozen=True)
class Blueprint:
    recipe: Recipe
    config: ModelConfig
    precision: str
    ramp: int  # steps over which ternary rounding is blended in
    seq: int  # no sample is longer
    fill: float = 1.0  # the mean length of a sample, as a share of that
    recomputes: bool = False
    seat: Seat = field(default_factory=Seat)
    teaching: Teaching | None = None

    @functools.cached_property
    def job(self) -> Job:
        recipe = self.recipe
        model = build_model(self.config, self.precision, self.ramp, recipe.weight_bits, recipe.init_std)
        if self.teaching:
            teacher = build_model(self.teaching.config, self.precision, weight_bits=recipe.weight_bits, prefix=TEACHER)
            model = taught(model, teacher, self.teaching)
        return Job(
            model,
            recipe.updating,
            recipe.batch,
            self.seq,
            self.fill,
            Int8Codec(model.width) if recipe.activation_bits == 8 else InputCodec(),
            recipe.seed,
            self.recomputes,
            self.seat,
            compressor_for(recipe.compressing) if recipe.compressing else None,
        )
