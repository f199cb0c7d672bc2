"""From a run's config to the job that the planner and the engine take."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from shoestring.data.sampling.batches import REPLAY
from shoestring.data.sampling.dataset import DataInfo
from shoestring.distributed.compression import compressor_for
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.nn.activations import InputCodec, Int8Codec
from shoestring.objectives.distillation import TEACHER
from shoestring.objectives.divergence import TopKDivergence
from shoestring.objectives.objective import LossTerm
from shoestring.planning.plan import Job
from shoestring.planning.sharing import World
from shoestring.settings.run_config import RunConfig, compression_config_of
from shoestring.synth.replay import MAX_REPLAY_TOKENS, replayed_prompts
from shoestring.tasks import task_named

_USUAL_REPLAY_TOKENS = 28


@dataclass(frozen=True)
class JobSpec:
    """All that decides a job, in a form that can be sent to another process."""

    config: RunConfig
    model: ModelConfig
    teacher: ModelConfig | None
    data: DataInfo
    precision: str  # never "auto"
    world: World = field(default_factory=World)

    @functools.cached_property
    def job(self) -> Job:
        task = task_named(self.config.objective)
        config = self.config.changed(samples_per_record=task.samples_per_record(self.config))  # it is not sent
        data = self.data
        ramp = config.ternary_ramp or 0
        std = config.init_std or 0.02
        model = build_model(
            self.model, self.precision, ramp, config.weight_bits, std, activation_bits=config.activation_bits
        )
        teacher = None
        if self.teacher:
            teacher = build_model(self.teacher, self.precision, weight_bits=config.teacher_bits, prefix=TEACHER)
        seq = data.longest or task.sequences_per_record * config.seq
        mean_length = data.mean_length or seq
        if config.replay:
            seq = max(seq, min(data.prompt_overhead + MAX_REPLAY_TOKENS, self.model.max_seq_len))
        compression = compression_config_of(config)
        is_revisited = (
            task.is_supervised and not data.facts and ((config.steps or 0) - 1) * config.batch >= data.samples
        )
        return Job(
            model,
            config.optimizer_config,
            config.sequences + config.replayed,
            seq,
            fill=mean_length / seq,
            inputs=Int8Codec(model.width) if config.activation_bits == 8 else InputCodec(),
            seed=config.seed,
            recomputes=bool(config.recompute),
            world=self.world,
            compressor=compressor_for(compression) if compression else None,
            objective=task.objective(config, model, teacher, self.world.size),
            other_losses={REPLAY: LossTerm(TopKDivergence(), config.replay_weight or 1.0)} if config.replay else {},
            shared_prefix=data.shared_prefix if model.shares_prefixes else 0,
            spared_tokens=_spared_tokens(config, data, task.sequences_per_record),
            revisited_samples=data.samples + replayed_prompts(config) if is_revisited else 0,
            sync_every=config.sync_every or 0,
            last_step=config.steps or 0,
        )

    def description(self) -> dict[str, Any]:
        """For the other processes, without the settings that may hold secrets."""
        public = replace(self, config=self.config.changed(data=None, val=None, mirror=None, notify=None))
        values: dict[str, Any] = TypeAdapter(JobSpec).dump_python(public, mode="json")
        return values


def job_from(description: dict[str, Any], world: World) -> Job:
    return replace(TypeAdapter(JobSpec).validate_python(description), world=world).job


def _spared_tokens(config: RunConfig, data: DataInfo, sequences: int) -> float:
    """A record's sequences share their prompt, and a replayed sample is shorter than most."""
    repeated = (sequences - 1) * max(0.0, data.mean_length / sequences - data.mean_targets)
    shorter = max(0.0, data.mean_length - data.prompt_overhead - _USUAL_REPLAY_TOKENS)
    return (config.sequences * repeated + config.replayed * shorter) / (config.sequences + config.replayed)
