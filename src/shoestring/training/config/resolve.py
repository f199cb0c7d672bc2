"""Every default that is not a constant, or a task's own."""

import math
from dataclasses import dataclass

from shoestring.data.sampling.dataset import DataInfo
from shoestring.errors import InputError
from shoestring.optim.rules import newton_schulz_flops
from shoestring.settings import RUN_FORMAT
from shoestring.settings.growth.events import parse_growth
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.growth.reshaping import check_reshaping, reshaping_of
from shoestring.settings.presets import PRESETS, Shape, preset_for
from shoestring.settings.run_config import RunConfig, compression_config_of, default, scratch_shape
from shoestring.settings.schema import DECLARATIONS, LENGTHS, SHAPE_SETTINGS, Settings
from shoestring.tasks.task import TUNING_BATCH, Epochs, Task
from shoestring.training.config.checks import RANKED_OPTIMIZERS, applies, check_base, check_consistent
from shoestring.training.config.learning_rate import default_lr
from shoestring.training.setup.base import Base

_TUNING_SEQ = 1024
_REPLAY = 0.2
_SMALL_BATCH_TOKENS = 2048
_SMALL_BATCH_MOMENTUM = 0.85  # Muon's usual 0.95 is from far larger batches
_TIMED_COOLDOWN = 0.4  # the clock cannot move this last part of a run
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. 2022
_MOST_EPOCHS = 4  # up to here, repeated data is nearly as good as new (Muennighoff et al. 2023)
_FEWEST_STEPS = 100
FEWEST_TO_CHOOSE_BY = 32  # examples in an evaluation; on fewer, the best checkpoint is a matter of luck


@dataclass(frozen=True)
class MachineInfo:
    has_native_kernels: bool = False
    last_step_in_time: int | None = None  # that `--time` allows, once steps have been timed


def _is_new(settings: Settings) -> bool:
    """In a config that a run wrote, a setting that is missing is off, and gets no default."""
    return not settings.format


def _muon_is_cheap(settings: Settings, shape: Shape, batch: int, seq: int) -> bool:
    """Whether Muon's products are under about a quarter of the step, once the model has grown."""
    largest = ModelShape(shape, 1.0)
    for growth in map(parse_growth, settings.grow or ()):
        if growth.width % (shape.width // shape.kv_heads) == 0:  # any other width is refused later
            largest = largest.larger(growth)
    shape = largest.shape
    matrices = shape.block_matrices
    if rank := settings.final_rank or settings.factor_rank:
        matrices = [(side, min(rank, *matrix)) for matrix in matrices for side in matrix]
    flops = sum(newton_schulz_flops(*matrix) for matrix in matrices)
    return 2 * shape.layers * flops <= batch * seq * shape.flops_per_token(seq)  # symmetry spares it a third


def _from_scratch(settings: Settings, task: Task, data: DataInfo) -> Settings:
    settings = settings.with_defaults(model=task.preset or preset_for(data.size))
    preset = PRESETS[str(settings.model)]
    has_groups = preset.shape.heads != preset.shape.kv_heads
    shape = scratch_shape(
        settings.with_defaults(vocab=data.tokenizer_size, kv_heads=None if has_groups else settings.heads)
    )
    # The 256 bytes and the end token, and two more to frame and mask a text.
    needed = data.tokenizer_size or (259 if preset.is_encoder else 257)
    if shape.vocab < needed:
        raise InputError(
            f"--vocab {shape.vocab} is too small: the tokenizer needs {needed:,} tokens.\nRaise it, or leave it out."
        )
    batch = settings.batch or preset.batch
    seq = settings.seq or preset.seq
    optimizer = settings.optimizer or ("muon" if _muon_is_cheap(settings, shape, batch, seq) else "adamw")
    has_small_batch = _is_new(settings) and optimizer == "muon" and batch * seq <= _SMALL_BATCH_TOKENS
    return settings.with_defaults(
        **{name: getattr(shape, name) for name in SHAPE_SETTINGS},
        tokenizer=None if settings.teacher else "bpe",
        batch=batch,
        seq=seq,
        optimizer=optimizer,
        momentum=_SMALL_BATCH_MOMENTUM if has_small_batch else None,
        weight_decay=0.1,
        # Nguyen & Salazar 2019. Adam learns far faster from this in a narrow model; Muon does a little better without.
        init_std=0.02 if optimizer == "muon" else float(f"{(0.4 / shape.width) ** 0.5:.2g}"),
    ).changed(ternary=bool(settings.ternary or settings.fully_ternary or settings.hadamard))


def _fine_tuning(settings: Settings, task: Task, base: Base, data: DataInfo, machine: MachineInfo) -> Settings:
    model = base.config
    is_short_text = data.samples and not data.has_conversations
    if settings.dropout and _is_new(settings) and not base.has_dropout:
        raise InputError(f"--dropout has no effect, as the config of {base.name} asks for none.\nLeave it out.")
    if _is_new(settings) and "dropout" in task.settings and base.has_dropout:
        settings = settings.with_defaults(dropout=True)
    if settings.lora:
        # Only where packing is faster and its quality has been measured, and no flag asks for other arithmetic.
        asks_for_floats = settings.weight_bits or settings.precision not in (None, "auto")
        packs = model.generates and task.head == model.head and machine.has_native_kernels and not asks_for_floats
        base_bits = None if model.ggml_types else 8 if packs else 32
        settings = settings.with_defaults(lora_alpha=2.0 * settings.lora, base_bits=base_bits)
        if settings.base_bits != 32 and task.head == "causal_lm":  # its products have 8 bits anyway
            settings = settings.with_defaults(activation_bits=16)
    return settings.with_defaults(
        keep_template=False,
        replay=_REPLAY if base.is_chat_model and "replay" in task.settings else 0.0,
        ternary=model.ternary,
        batch=min(TUNING_BATCH, data.samples) if is_short_text else TUNING_BATCH,
        seq=data.seq or min(model.max_seq_len, _TUNING_SEQ),
        optimizer="adamw",
        weight_decay=0.0,
    )


def _with_optimizer(config: RunConfig, shape: Shape, lr: float) -> RunConfig:
    lr = default(config.lr, lr)
    if default(config.min_lr, 0) > lr:
        raise InputError(f"--min-lr {config.min_lr:g} is above the peak rate of {lr:g}.\nLower it, or raise --lr.")
    if compression := compression_config_of(config):
        config = config.changed(
            compression=compression.kind, compression_share=compression.share, compression_rank=compression.rank
        )
    return config.with_defaults(
        lr=lr,
        min_lr=None if config.schedule == "constant" else float(f"{lr / 10:.12g}"),
        optimizer_rank=max(1, shape.width // 4) if config.optimizer in RANKED_OPTIMIZERS else None,
    )


def _steps(config: RunConfig, task: Task, epochs: Epochs, shape: Shape, data: DataInfo, machine: MachineInfo) -> int:
    epoch = data.samples / config.batch
    most = machine.last_step_in_time or math.inf
    if config.steps:
        return config.steps
    if config.tokens:
        return math.ceil(config.tokens / (config.sequences * data.mean_length))
    if config.epochs:
        return math.ceil(config.epochs * data.samples / config.batch)
    if config.is_tuning or not task.is_supervised:
        enough = max(epochs.usual * epoch, min(epochs.fewest_steps, epochs.most * epoch))
        return math.ceil(min(most, enough))
    if config.time:
        return int(most)
    wanted = _TOKENS_PER_PARAMETER * shape.params / data.mean_length
    return max(_FEWEST_STEPS, math.ceil(min(wanted, _MOST_EPOCHS * data.samples) / config.batch))


def _with_length(config: RunConfig, task: Task, steps: int, *, is_ramped: bool) -> RunConfig:
    config = config.changed(**dict.fromkeys(LENGTHS) | {"steps": steps, "first_steps": steps})
    config = config.with_defaults(
        warmup=min(math.ceil(steps / 10), task.max_warmup),
        ternary_ramp=steps // 2 if is_ramped else None,
        review_every=config.reshaping.interval if config.reshaping.reviews else None,
    )
    for name, length in (("--warmup", config.lr_schedule.warmup), ("--ternary-ramp", config.ternary_ramp or 0)):
        if length > steps:
            raise InputError(f"{name} {length} is longer than the run of {steps} steps.\nLower it.")
    return config


def _with_evaluation(config: RunConfig, task: Task, data: DataInfo, steps: int, *, is_timed: bool) -> RunConfig:
    only_at_the_ends = data.validates_on_taught and not config.probe  # the training loss tells the rest
    every = default(config.eval_every, steps if only_at_the_ends else min(max(steps // task.evaluations, 10), 1000))
    step_tokens = round(config.sequences * data.mean_length)
    # A forward pass costs a third of a step, so this is a fifteenth of the time, or under --time a third of that.
    tokens = min(max(1, min(every, steps) // (15 if is_timed else 5)) * step_tokens, 2**18)
    if only_at_the_ends:
        tokens = max(1, min(steps // 50, 8)) * step_tokens
    elif config.is_tuning and data.has_conversations:
        tokens = max(tokens, round(1.25 * FEWEST_TO_CHOOSE_BY * data.mean_length))
    tokens = max(tokens, round(task.min_eval_examples * data.mean_length))
    return config.changed(eval_every=every, eval_tokens=default(config.eval_tokens, tokens) if every else None)


def resolve(given: Settings, task: Task, base: Base | None, data: DataInfo, machine: MachineInfo) -> RunConfig:
    """`base` is the model that is fine-tuned. The length stays open until the data is read, and `--time` is timed."""
    check_consistent(given, task)
    check_base(given, base.config if base else None)
    own = task.defaults(given, base.config if base else None, data)
    settings = given.with_defaults(objective=task.name, hold_out=data.hold_out, **own.settings)
    settings = _fine_tuning(settings, task, base, data, machine) if base else _from_scratch(settings, task, data)
    shape = base.config.shape if base else scratch_shape(settings)
    check_reshaping(settings, shape)
    reshaping = reshaping_of(settings)
    final_shape = reshaping.extremes(ModelShape(shape, 1.0))[-1].shape

    # A run's length can follow the clock if nothing but the end of its learning rate depends on that length.
    has_schedule = given.schedule or isinstance(given.warmup, float) or given.sync_every or not reshaping.is_static
    keeps_time = bool(given.time) and _is_new(given) and not (base or has_schedule)
    if keeps_time:
        settings = settings.changed(schedule="wsd", cooldown=_TIMED_COOLDOWN)
    declared = {name: each.default for name, each in DECLARATIONS.items() if applies(name, settings, task)}
    config = RunConfig.of(settings.with_defaults(**declared)).changed(
        format=RUN_FORMAT, final_rank=reshaping.final_rank or None, keeps_time=keeps_time, enough_loss=own.enough_loss
    )
    config = config.changed(samples_per_record=task.samples_per_record(config))
    is_encoder = base.config.is_encoder if base else PRESETS[config.model].is_encoder
    lr = own.lr_factor * default_lr(config, final_shape.width, task.head, is_encoder=is_encoder)
    config = _with_optimizer(config, shape, float(f"{lr:.2g}"))
    if not data.samples or (given.time and not machine.last_step_in_time):
        return config
    steps = _steps(config, task, own.epochs or task.epochs, final_shape, data, machine)
    config = _with_length(config, task, steps, is_ramped=bool(base and config.ternary and not base.config.ternary))
    if base:  # each epoch has a new wording of each fact
        config = config.with_defaults(augment=max(1, round(steps * config.batch / data.samples)) if data.facts else 0)
    return _with_evaluation(config, task, data, steps, is_timed=bool(given.time))
