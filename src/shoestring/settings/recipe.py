"""What a run learns, with every default filled in."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from shoestring.errors import InputError
from shoestring.settings.feedback import Feedback, feedback_kind, feedback_of, head_objective
from shoestring.settings.growth.events import parse_growth
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.growth.reshaping import Reshaping, reshaping_of
from shoestring.settings.presets import PRESETS, Preset, Shape, preset_for
from shoestring.settings.schema import Compression, Objective, Optimizer, Settings, flag

T = TypeVar("T")
SHAPE_SETTINGS = ("width", "layers", "heads", "kv_heads", "ff", "vocab")

_RANKED = ("galore", "galore-mini", "apollo")
_TUNING_BATCH = 8
_GRPO_PROMPTS = 4
_TUNING_SEQ = 1024
_SMALL_BATCH_TOKENS = 2048
_SMALL_BATCH_MOMENTUM = 0.85
_COMPRESSION_SHARES = {"top-k": 0.05, "random-k": 0.1}


class Lora(NamedTuple):
    rank: int
    alpha: float
    targets: tuple[str, ...]  # the last parts of the matrices' names; none for all
    layers: int | None = None  # only the last so many blocks have adapters


class OptimizerConfig(NamedTuple):
    """The optimizer, and the options that shape its state."""

    optimizer: Optimizer
    rank: int | None = None
    error_feedback: bool = False
    state_bits: int = 32
    momentum: float | None = None  # None for each rule's own


class CompressionConfig(NamedTuple):
    """How gradients are compressed between processes."""

    kind: Compression
    share: float | None = None
    rank: int | None = None


class BaseModelInfo(NamedTuple):
    """What the recipe must know of a model that is to be fine-tuned."""

    shape: Shape
    ternary: bool
    context: int
    add_special_tokens: bool = False  # it wants [CLS] and [SEP] around a text
    objective: Objective = "causal"
    is_plain: bool = True  # neither fully ternary nor with the Hadamard transform
    is_gguf: bool = False
    hf_family: str | None = None  # if it runs in transformers' code

    @property
    def generates(self) -> bool:
        return not self.add_special_tokens


@dataclass(frozen=True)
class Recipe:
    """The settings that can be resolved before the data is tokenized. `Schedule` has the rest."""

    model: str
    shape: Shape
    ternary: bool
    batch: int
    seq: int
    optimizer_config: OptimizerConfig
    clip: float = 1.0
    seed: int = 0
    is_tuning: bool = False
    blends: bool = False  # a float model is turned ternary
    lora: Lora | None = None
    weight_bits: int = 32
    activation_bits: int = 32
    compression_config: CompressionConfig | None = None
    init_std: float = 0.02
    reshaping: Reshaping = field(default_factory=Reshaping)
    generates: bool = True  # the architecture can predict the next token, whatever this run's objective
    add_special_tokens: bool = False  # the model wants [CLS] and [SEP] around a text
    objective: Objective = "causal"
    fully_ternary: bool = False  # this and the next are for a run from scratch; a trained model has its own
    hadamard: int = 0
    base_bits: int = 32  # under LoRA, 8 or 4 packs the frozen matrices of a float base
    base_is_gguf: bool = False  # then the file decides how they are held
    feedback: Feedback | None = None
    dropout: bool = False
    sync_every: int = 0

    @property
    def record_seq(self) -> int:
        """The most tokens in one record. A pair's two sequences are planned as one."""
        return 2 * self.seq if self.feedback and self.feedback.has_pairs else self.seq

    @property
    def sequences(self) -> int:
        """In a step. A batch of prompts has a group of answers for each."""
        return self.batch * ((self.feedback and self.feedback.group) or 1)

    @property
    def teacher_bits(self) -> int:
        return max(16, self.weight_bits)

    @property
    def is_encoder(self) -> bool:
        return not self.generates

    @property
    def final_shape(self) -> Shape:
        """After every scheduled growth."""
        return self.reshaping.extremes(ModelShape(self.shape, 1.0))[-1].shape

    @property
    def optimizer(self) -> Optimizer:
        return self.optimizer_config.optimizer

    def as_settings(self) -> dict[str, Any]:
        """The resolved values, as a run saves them."""
        names = ("model", "ternary", "batch", "seq", "optimizer", "clip", "seed", "objective")
        values = {name: getattr(self, name) for name in (*names, "weight_bits", "activation_bits")}
        values["state_bits"] = self.optimizer_config.state_bits
        values["optimizer_rank"] = self.optimizer_config.rank
        values["momentum"] = self.optimizer_config.momentum
        if self.compression_config:
            values["compression"] = self.compression_config.kind
            values["compression_share"] = self.compression_config.share
            values["compression_rank"] = self.compression_config.rank
        values |= self.reshaping.as_settings()
        if self.feedback:
            values |= self.feedback.as_settings()
        if self.lora:
            values["lora_alpha"] = self.lora.alpha
            values["lora_layers"] = self.lora.layers
            values["base_bits"] = None if self.base_is_gguf else self.base_bits
        if not self.is_tuning:
            values |= {name: getattr(self.shape, name) for name in SHAPE_SETTINGS}
            values["init_std"] = self.init_std
        return values


def default(value: T | None, otherwise: T) -> T:
    return otherwise if value is None else value


def newton_schulz_flops(*sides: int) -> int:
    """What Muon spends on one matrix."""
    return 5 * (4 * min(sides) ** 2 * max(sides) + 2 * min(sides) ** 3)


def muon_is_cheap(shape: Shape, batch: int, seq: int, rank: int | None = None) -> bool:
    """Whether Muon's own products are under about a quarter of the step. Symmetry spares it a third of these flops."""
    matrices = shape.block_matrices
    if rank:
        matrices = [(side, min(rank, *matrix)) for matrix in matrices for side in matrix]
    flops = sum(newton_schulz_flops(*matrix) for matrix in matrices)
    return 2 * shape.layers * flops <= batch * seq * shape.flops_per_token(seq)


def is_tuning(settings: Settings) -> bool:
    return settings.model is not None and settings.model not in PRESETS


def lora_of(settings: Settings) -> Lora | None:
    if not settings.lora:
        return None
    targets = tuple(name.strip() for name in settings.lora_targets.split(",")) if settings.lora_targets else ()
    alpha = default(settings.lora_alpha, 2.0 * settings.lora)
    return Lora(settings.lora, alpha, targets, settings.lora_layers)


def optimizer_config_of(settings: Settings, optimizer: Optimizer, shape: Shape) -> OptimizerConfig:
    if settings.optimizer_rank and optimizer not in _RANKED:
        raise InputError(f"--optimizer-rank has no effect on {optimizer}.\nUse {', '.join(_RANKED)}, or leave it out.")
    if settings.error_feedback and optimizer != "galore-mini":
        raise InputError(f"--error-feedback has no effect on {optimizer}.\nUse galore-mini, or leave it out.")
    rank = default(settings.optimizer_rank, max(1, shape.width // 4)) if optimizer in _RANKED else None
    return OptimizerConfig(optimizer, rank, bool(settings.error_feedback), settings.state_bits or 32, settings.momentum)


def compression_config_of(settings: Settings) -> CompressionConfig | None:
    kind = settings.compression or ("2-bit" if settings.sync_every else None)
    for name, kinds in (("compression_share", list(_COMPRESSION_SHARES)), ("compression_rank", ["powersgd"])):
        if getattr(settings, name) and kind not in kinds:
            raise InputError(f"{flag(name)} has no effect without --compression {' or '.join(kinds)}.\nLeave it out.")
    if kind is None:
        return None
    share = settings.compression_share or _COMPRESSION_SHARES.get(kind)
    rank = default(settings.compression_rank, 8) if kind == "powersgd" else None
    return CompressionConfig(kind, share, rank)


def _scratch_shape(settings: Settings, preset: Preset, tokenizer_size: int | None) -> Shape:
    changes = {name: value for name, value in settings.given().items() if name in SHAPE_SETTINGS}
    if tokenizer_size:
        changes.setdefault("vocab", tokenizer_size)
    if settings.heads and preset.shape.heads == preset.shape.kv_heads:
        changes.setdefault("kv_heads", settings.heads)
    shape = replace(preset.shape, **changes)
    # The 256 bytes and the end token, and two more to frame and mask a text.
    needed = tokenizer_size or (259 if preset.add_special_tokens else 257)
    if shape.vocab < needed:
        raise InputError(
            f"--vocab {shape.vocab} is too small: the tokenizer needs {needed:,} tokens.\nRaise it, or leave it out."
        )
    return shape


def _scratch_optimizer(settings: Settings, shape: Shape, batch: int, seq: int) -> Optimizer:
    """Muon, if it is still cheap once the model has grown."""
    largest = ModelShape(shape, 1.0)
    for growth in map(parse_growth, settings.grow or ()):
        if growth.width % (shape.width // shape.kv_heads) == 0:  # any other width is refused later
            largest = largest.larger(growth)
    is_cheap = muon_is_cheap(largest.shape, batch, seq, settings.final_rank or settings.factor_rank)
    return "muon" if is_cheap else "adamw"


def _from_scratch(settings: Settings, data_bytes: int, tokenizer_size: int | None) -> Recipe:
    if settings.lora:
        raise InputError("--lora adapts a trained model, and this run is from scratch.\nName one with --model.")
    model = default(settings.model, "encoder-small" if settings.objective == "masked" else preset_for(data_bytes))
    preset = PRESETS[model]
    shape = _scratch_shape(settings, preset, tokenizer_size)
    batch = default(settings.batch, preset.batch)
    seq = default(settings.seq, preset.seq)
    optimizer = settings.optimizer or _scratch_optimizer(settings, shape, batch, seq)
    # Nguyen & Salazar 2019. Adam learns far faster from this in a narrow model; Muon does a little better without.
    std = default(settings.init_std, 0.02 if optimizer == "muon" else float(f"{(0.4 / shape.width) ** 0.5:.2g}"))
    return Recipe(
        model,
        shape,
        bool(settings.ternary or settings.fully_ternary or settings.hadamard),
        batch,
        seq,
        optimizer_config_of(settings, optimizer, shape),
        init_std=std,
        generates=preset.generates,
        add_special_tokens=preset.add_special_tokens,
        objective=head_objective(settings) or ("causal" if preset.generates else "masked"),
        fully_ternary=bool(settings.fully_ternary),
        hadamard=settings.hadamard or 0,
    )


def with_default_momentum(recipe: Recipe) -> Recipe:
    """For a new run. Muon's usual 0.95 is from far larger batches; benchmarks/sweeps/ has the runs behind this."""
    is_small = recipe.optimizer == "muon" and not recipe.is_tuning and recipe.batch * recipe.seq <= _SMALL_BATCH_TOKENS
    if not is_small or recipe.optimizer_config.momentum is not None:
        return recipe
    return replace(recipe, optimizer_config=recipe.optimizer_config._replace(momentum=_SMALL_BATCH_MOMENTUM))


def _check_base(settings: Settings, base: BaseModelInfo, *, ternary: bool) -> None:
    model = settings.model
    own = (*SHAPE_SETTINGS, "tokenizer", "init_std", "fully_ternary", "hadamard")
    fixed = [flag(name) for name in own if getattr(settings, name)]
    if fixed:
        raise InputError(f"{' and '.join(fixed)} cannot change {model}, which has its own.\nLeave that out.")
    if settings.lora and (ternary or base.ternary):
        raise InputError("--lora cannot be merged into ternary weights.\nFine-tune the whole model instead.")
    if base.ternary and not ternary:
        raise InputError(
            f"{model} is ternary, and its float weights mean nothing by themselves.\nLeave out --no-ternary."
        )
    if base.is_gguf and not settings.lora:
        raise InputError(
            f"{model} is a GGUF model, whose weights can only be frozen.\n"
            "Add --lora 16, or give the model's Hub name to train all of it."
        )
    if base.is_gguf and settings.base_bits:
        raise InputError(f"--base-bits has no effect on {model}: a GGUF file is used as it is.\nLeave it out.")
    if default(settings.lora_layers, 0) > base.shape.layers:
        raise InputError(
            f"--lora-layers {settings.lora_layers} is more than the {base.shape.layers} blocks of {model}.\n"
            "Lower it, or leave it out to adapt them all."
        )


def _tuning(settings: Settings, base: BaseModelInfo) -> Recipe:
    ternary = default(settings.ternary, base.ternary)
    _check_base(settings, base, ternary=ternary)
    return Recipe(
        model=str(settings.model),
        shape=base.shape,
        ternary=ternary,
        batch=default(settings.batch, _GRPO_PROMPTS if feedback_kind(settings) == "grpo" else _TUNING_BATCH),
        seq=default(settings.seq, min(base.context, _TUNING_SEQ)),
        optimizer_config=optimizer_config_of(settings, settings.optimizer or "adamw", base.shape),
        is_tuning=True,
        blends=ternary and not base.ternary,
        lora=lora_of(settings),
        base_bits=default(settings.base_bits, 32),
        base_is_gguf=base.is_gguf,
        dropout=bool(settings.dropout),
        generates=base.generates,
        add_special_tokens=base.add_special_tokens,
        objective=head_objective(settings) or base.objective,
    )


def resolve_recipe(
    settings: Settings, *, data_bytes: int, tokenizer_size: int | None, base: BaseModelInfo | None = None
) -> Recipe:
    """`tokenizer_size` is None while the tokenizer is still to be trained."""
    recipe = _tuning(settings, base) if base else _from_scratch(settings, data_bytes, tokenizer_size)
    recipe = replace(recipe, feedback=feedback_of(settings))
    if default(settings.micro_batch, 0) > recipe.sequences:
        raise InputError(
            f"--micro-batch {settings.micro_batch} is larger than the batch of {recipe.sequences}.\n"
            "Lower it, or raise --batch."
        )
    if settings.ternary_ramp is not None and not recipe.blends:
        raise InputError("--ternary-ramp has an effect only with --ternary on a float --model.\nLeave it out.")
    reshaping = reshaping_of(settings, recipe.shape, recipe.optimizer, ternary=recipe.ternary, is_tuning=bool(base))
    recipe = replace(recipe, compression_config=compression_config_of(settings), reshaping=reshaping)
    plain = ("clip", "seed", "weight_bits", "activation_bits", "sync_every")
    return replace(recipe, **{name: value for name, value in settings.given().items() if name in plain})
