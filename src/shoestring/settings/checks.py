"""Settings that do not go together."""

from shoestring.errors import InputError
from shoestring.settings.recipe import BaseModelInfo, Recipe, is_tuning
from shoestring.settings.schema import LENGTHS, Settings, flag
from shoestring.settings.units import counted, parse_columns, parse_weights


def check_consistent(settings: Settings) -> None:
    """Refuse settings that contradict each other or would have no effect."""
    lengths = [flag(name) for name in LENGTHS if getattr(settings, name)]
    if len(lengths) > 1:
        raise InputError(f"{' and '.join(lengths)} each set the length of the run.\nGive only one.")
    if settings.min_lr is not None and settings.schedule == "constant":
        raise InputError("--min-lr has no effect with --schedule constant.\nLeave one of them out.")
    if settings.cooldown and settings.schedule != "wsd":
        raise InputError("--cooldown has no effect without --schedule wsd.\nAdd that, or leave it out.")
    if settings.hold_out is not None and settings.val:
        raise InputError("--hold-out has no effect with --val.\nLeave one of them out.")
    if settings.compare is not None and not is_tuning(settings):
        raise InputError("--compare has no effect on a run from scratch.\nLeave it out.")
    for name in ("eval_tokens", "probe"):
        if getattr(settings, name) and settings.eval_every == 0:
            raise InputError(f"{flag(name)} has no effect with --eval-every 0.\nLeave one of them out.")
    for name in ("teacher_temperature", "teacher_weight"):
        if getattr(settings, name) and not settings.teacher:
            raise InputError(f"{flag(name)} has no effect without --teacher.\nAdd --teacher MODEL, or leave it out.")
    if settings.ternary is False and (settings.fully_ternary or settings.hadamard):
        raise InputError("--fully-ternary and --hadamard are kinds of --ternary.\nLeave out --no-ternary.")
    for name in ("lora_alpha", "lora_targets", "lora_layers", "base_bits"):
        if getattr(settings, name) and not settings.lora:
            raise InputError(f"{flag(name)} has no effect without --lora.\nAdd --lora RANK, or leave it out.")
    if settings.mix:
        weights = len(parse_weights(settings.mix))
        sources = len(settings.data or ())
        if weights != sources or weights < 2:
            raise InputError(
                f"--mix has {counted(weights, 'weight')} for {counted(sources, 'source')}.\n"
                "Give two or more DATA, and a weight for each. Quote a glob to make it one source."
            )


def _check_encoder(settings: Settings, recipe: Recipe) -> None:
    unsupported = {
        "--ternary": recipe.ternary,
        "--grow": settings.grow,
        "--activation-bits 8": settings.activation_bits == 8,
        "fewer --kv-heads than --heads": recipe.shape.kv_heads != recipe.shape.heads,
        "a --seq below 3": recipe.seq < 3,
    }
    for choice, is_made in unsupported.items():
        if is_made:
            raise InputError(f"an encoder cannot be trained with {choice}.\nLeave that out.")


def _check_latent_bits(recipe: Recipe) -> None:
    if recipe.is_tuning or not recipe.ternary:
        raise InputError("--weight-bits 8 is for a --ternary model from scratch.\nUse --weight-bits 16.")
    if recipe.reshaping.factors or not recipe.reshaping.is_static:
        raise InputError("--weight-bits 8 cannot be combined with factors or growth.\nUse --weight-bits 16.")


def _check_hf_model(settings: Settings, family: str) -> None:
    for name in ("ternary", "factor_rank", "grow", "activation_bits"):
        if getattr(settings, name) not in (None, False, 32):
            raise InputError(f"{flag(name)} is not implemented for a {family} model.\nLeave it out.")


def check_kind(settings: Settings, recipe: Recipe, base: BaseModelInfo | None) -> None:
    """Refuse what a kind of model or an objective cannot do."""
    if recipe.objective == "masked" and recipe.generates:
        raise InputError(
            f"--objective masked needs an encoder, and {recipe.model} is none.\nTry --model encoder-small."
        )
    if recipe.feedback and not (recipe.generates and (base is None or base.objective == "causal")):
        raise InputError(f"--objective {recipe.feedback.kind} needs a model that writes text.\nGive another --model.")
    if settings.dropout and (recipe.feedback or base is None):
        raise InputError("--dropout has no effect from scratch, or with preferences and rewards.\nLeave it out.")
    if recipe.weight_bits == 8:
        _check_latent_bits(recipe)
    if base and base.hf_family:
        _check_hf_model(settings, base.hf_family)
    elif not recipe.generates:
        _check_encoder(settings, recipe)
    for name in ("teacher", "probe", "system"):
        if getattr(settings, name) and recipe.objective != "causal":
            raise InputError(f"{flag(name)} has no effect with --objective {recipe.objective}.\nLeave it out.")
    if recipe.objective == "classify" and (recipe.fully_ternary or recipe.hadamard or (base and not base.is_plain)):
        raise InputError("a classifier cannot be fully ternary or have the Hadamard transform.\nUse plain --ternary.")
    if recipe.lora and base and recipe.objective not in ("classify", base.objective):
        raise InputError(f"--lora cannot give {recipe.model} a new head.\nFine-tune the whole model instead.")
    if settings.columns and "label" in dict(parse_columns(settings.columns)) and recipe.objective != "classify":
        raise InputError("a label in --columns has no effect without --objective classify.\nAdd that.")
