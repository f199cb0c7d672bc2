"""Settings that do not go together, or that the model cannot take."""

from shoestring.errors import InputError
from shoestring.models.config import ModelConfig
from shoestring.settings.declaration import flag
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import DECLARATIONS, LENGTHS, SHAPE_SETTINGS, Settings
from shoestring.settings.units import counted, parse_columns, parse_weights
from shoestring.tasks import all_tasks
from shoestring.tasks.task import Task

RANKED_OPTIMIZERS = ("galore", "galore-mini", "apollo")
_READ_AS = {  # the roles of --columns that only some kinds of records have
    "label": ("labelled", "queries", "tagged"),
    "text_pair": ("labelled", "queries"),
    "query": ("queries",),
    "entities": ("tagged",),
    "tokens": ("tagged",),
}


def _tasks_that_list(name: str) -> list[str]:
    return [task.name for task in all_tasks() if name in task.settings]


def applies(name: str, settings: Settings, task: Task) -> bool:
    """Whether that setting would have an effect."""
    needs = DECLARATIONS[name].needs
    return (not needs or bool(getattr(settings, needs))) and (name in task.settings or not _tasks_that_list(name))


def check_consistent(settings: Settings, task: Task) -> None:
    """Refuse settings that contradict each other or would have no effect."""
    for name, value in settings.given().items():
        if not value or applies(name, settings, task):
            continue
        if needs := DECLARATIONS[name].needs:
            raise InputError(f"{flag(name)} has no effect without {flag(needs)}.\nAdd that, or leave it out.")
        raise InputError(
            f"{flag(name)} has no effect with --objective {task.name}.\n"
            f"Leave it out, or use --objective {' or '.join(_tasks_that_list(name))}."
        )
    lengths = [flag(name) for name in LENGTHS if getattr(settings, name)]
    if len(lengths) > 1:
        raise InputError(f"{' and '.join(lengths)} each set the length of the run.\nGive only one.")
    if settings.min_lr is not None and settings.schedule == "constant":
        raise InputError("--min-lr has no effect with --schedule constant.\nLeave one of them out.")
    if settings.cooldown and settings.schedule != "wsd":
        raise InputError("--cooldown has no effect without --schedule wsd.\nAdd that, or leave it out.")
    if settings.hold_out is not None and settings.val:
        raise InputError("--hold-out has no effect with --val.\nLeave one of them out.")
    for name in ("eval_tokens", "probe"):
        if getattr(settings, name) and settings.eval_every == 0:
            raise InputError(f"{flag(name)} has no effect with --eval-every 0.\nLeave one of them out.")
    if settings.replay_weight and settings.replay == 0 and not settings.format:
        raise InputError("--replay-weight has no effect with --replay 0.\nLeave one of them out.")
    if settings.decline and settings.augment == 0:
        raise InputError("--decline has no effect with --augment 0.\nLeave one of them out.")
    if settings.ternary is False and (settings.fully_ternary or settings.hadamard):
        raise InputError("--fully-ternary and --hadamard are kinds of --ternary.\nLeave out --no-ternary.")
    for role, _ in parse_columns(settings.columns) if settings.columns else ():
        if task.records not in (kinds := _READ_AS.get(role, (task.records,))):
            name = next(each.name for each in all_tasks() if each.records == kinds[0])
            raise InputError(f"{role} in --columns has no effect without --objective {name}.\nAdd that.")
    if settings.mix:
        weights = len(parse_weights(settings.mix))
        sources = len(settings.data or ())
        if weights != sources or weights < 2:
            raise InputError(
                f"--mix has {counted(weights, 'weight')} for {counted(sources, 'source')}.\n"
                "Give two or more DATA, and a weight for each. Quote a glob to make it one source."
            )


def check_base(settings: Settings, base: ModelConfig | None) -> None:
    """Refuse what cannot be done to the model that is fine-tuned, or without one."""
    model = settings.model
    if settings.ternary_ramp is not None and not (base and settings.ternary and not base.ternary):
        raise InputError("--ternary-ramp has an effect only with --ternary on a float --model.\nLeave it out.")
    if base is None:
        if settings.lora:
            raise InputError("--lora adapts a trained model, and this run is from scratch.\nName one with --model.")
        for name in ("compare", "dropout", "replay", "replay_weight", "augment", "decline"):
            if getattr(settings, name) is not None:
                raise InputError(f"{flag(name)} has no effect on a run from scratch.\nLeave it out.")
        return
    own = (*SHAPE_SETTINGS, "tokenizer", "init_std", "fully_ternary", "hadamard")
    if fixed := [flag(name) for name in own if getattr(settings, name)]:
        raise InputError(f"{' and '.join(fixed)} cannot change {model}, which has its own.\nLeave that out.")
    if settings.lora and (settings.ternary or base.ternary):
        raise InputError("--lora cannot be merged into ternary weights.\nFine-tune the whole model instead.")
    if base.ternary and settings.ternary is False:
        raise InputError(
            f"{model} is ternary, and its float weights mean nothing by themselves.\nLeave out --no-ternary."
        )
    if base.ggml_types and not settings.lora:
        raise InputError(
            f"{model} is a GGUF model, whose weights can only be frozen.\n"
            "Add --lora 16, or give the model's Hub name to train all of it."
        )
    if base.ggml_types and settings.base_bits:
        raise InputError(f"--base-bits has no effect on {model}: a GGUF file is used as it is.\nLeave it out.")
    if (settings.lora_layers or 0) > base.shape.layers:
        raise InputError(
            f"--lora-layers {settings.lora_layers} is more than the {base.shape.layers} blocks of {model}.\n"
            "Lower it, or leave it out to adapt them all."
        )
    unsupported = [flag(name) for name in ("ternary", "factor_rank", "grow") if getattr(settings, name)]
    unsupported += ["--activation-bits 8"] * (settings.activation_bits == 8)
    if base.uses_transformers and unsupported:
        raise InputError(f"{unsupported[0]} is not implemented for a {base.family} model.\nLeave it out.")


def _check_encoder(config: RunConfig, model: ModelConfig) -> None:
    unsupported = {
        "--ternary": config.ternary,
        "--grow": config.grow,
        "--activation-bits 8": config.activation_bits == 8,
        "fewer --kv-heads than --heads": model.shape.kv_heads != model.shape.heads,
        "a --seq below 3": config.seq < 3,
    }
    for choice, is_made in unsupported.items():
        if is_made:
            raise InputError(f"an encoder cannot be trained with {choice}.\nLeave that out.")


def check_resolved(config: RunConfig, model: ModelConfig, base: ModelConfig | None, processes: int) -> None:
    """The checks that need the defaults."""
    if config.optimizer_rank and config.optimizer not in RANKED_OPTIMIZERS:
        raise InputError(
            f"--optimizer-rank has no effect on {config.optimizer}.\n"
            f"Use {', '.join(RANKED_OPTIMIZERS)}, or leave it out."
        )
    if config.error_feedback and config.optimizer != "galore-mini":
        raise InputError(f"--error-feedback has no effect on {config.optimizer}.\nUse galore-mini, or leave it out.")
    if (config.micro_batch or 0) > (samples := config.sequences + config.replayed):
        raise InputError(
            f"--micro-batch {config.micro_batch} is larger than the batch of {samples}.\nLower it, or raise --batch."
        )
    if config.batch < processes:
        raise InputError(
            f"a batch of {config.batch} leaves some of the {processes} processes idle.\nStart fewer, or raise --batch."
        )
    if config.weight_bits == 8 and (base or not config.ternary):
        raise InputError("--weight-bits 8 is for a --ternary model from scratch.\nUse --weight-bits 16.")
    if config.weight_bits == 8 and (config.reshaping.factors or not config.reshaping.is_static):
        raise InputError("--weight-bits 8 cannot be combined with factors or growth.\nUse --weight-bits 16.")
    if config.weight_bits == 8 and processes > 1:
        raise InputError("--weight-bits 8 is not implemented for several processes.\nStart one, or use 16.")
    if config.lora and base and not model.labels and model.head not in (base.head, "embedding"):
        raise InputError(f"--lora cannot give {config.model} a new head.\nFine-tune the whole model instead.")
    if model.is_encoder and not model.uses_transformers:
        _check_encoder(config, model)
