"""Every setting, under the one name that it has as a flag, in a config file and in Python."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shoestring.errors import InputError
from shoestring.settings.growth.events import parse_growth
from shoestring.settings.presets import PRESETS
from shoestring.settings.rewards import parse_reward, require_named_code
from shoestring.settings.units import parse_columns, parse_count, parse_weights
from shoestring.settings.unknown_names import advice
from shoestring.settings.values import (
    Amount,
    Budget,
    Count,
    Duration,
    Extent,
    Listed,
    Natural,
    Paths,
    Positive,
    PositiveDuration,
    Rate,
    StepsOrDuration,
    StepsOrFraction,
    Text,
    as_list,
    readable_by,
)

StrPath = str | os.PathLike[str]
Optimizer = Literal["adamw", "muon", "adam-mini", "galore", "galore-mini", "apollo", "apollo-mini"]
Compression = Literal["bf16", "int8", "2-bit", "sign", "top-k", "random-k", "powersgd"]
Objective = Literal["causal", "masked", "classify"]
FeedbackKind = Literal["dpo", "orpo", "kto", "grpo"]  # these train a causal model
RankSchedule = Literal["constant", "linear", "cosine", "doubling", "plateau", "spectrum"]
ScheduleKind = Literal["cosine", "linear", "constant", "wsd"]

HELD_OUT = 0.05  # the usual share of the data
_LONGEST_SHOWN = 200  # characters of a refused value


def _setting(group: str, description: str) -> Any:
    return Field(None, title=group, description=description)


def _preset(name: str) -> str:
    return name.lower() if name.lower() in PRESETS else name


def _shown(name: str, value: object) -> str:
    """A refused value, as its error message gives it."""
    if name in ("notify", "mirror"):  # they may hold secrets
        return "that"
    if isinstance(value, int) and abs(value) > 10**_LONGEST_SHOWN:  # `repr` refuses very long integers
        return "so large"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "..."


class Checked(BaseModel):
    """Values from a user. A wrong one is an `InputError` that names its flag."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse(cls, values: Mapping[str, object], *, where: str = "") -> Self:
        """`where` names the file that the values came from."""
        named = {key.replace("-", "_"): value for key, value in values.items() if value is not None}
        if "from" in named:
            named["from_"] = named.pop("from")
        cls._refuse_unknown(named, where)
        try:
            return cls.model_validate(named)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            name = str(first["loc"][0])
            if name not in named:
                raise InputError(f"{flag(name)} is missing.\nAdd it; --help says what it takes.") from None
            raise InputError(f"{where}{flag(name)} cannot be {_shown(name, named[name])}: {reason}.") from None

    @classmethod
    def _refuse_unknown(cls, names: Iterable[str], where: str) -> None:
        """Names them all, so that a config from another tool can be put right in one go."""
        lines = []
        for name in names:
            if name not in cls.model_fields:
                hint = advice(name, cls.model_fields, repr) or "See `shoestring train --help`."
                lines.append(f"{where}there is no setting named {name!r}. {hint}")
        if lines:
            raise InputError("\n".join(lines))


class Settings(Checked):
    """What was asked for. None means that it was left to the run, or to the defaults."""

    data: Paths | None = _setting("Data", "Files, folders, globs and URLs. Default: Python's own source.")
    val: Paths | None = _setting("Data", "Validation data. Default: see --hold-out.")
    hold_out: Annotated[Amount, Field(le=0.5)] | None = _setting(
        "Data", "The share that is validated on, and not learned. Default: 0.05; to fine-tune on under 2,000 rows, 0."
    )
    tokenizer: Text | None = _setting("Data", "bpe (default: train one), code, bytes, a path or a Hub name.")
    columns: Annotated[Listed, readable_by(parse_columns)] | None = _setting(
        "Data", "prompt=A,response=B or text=A or text=A,label=B. Default: recognised by their names."
    )
    system: Text | None = _setting(
        "Data", "The system prompt of conversations without one. It is saved with the model."
    )
    keep_template: bool | None = _setting("Data", "Use the model's chat template with no change to it.")
    mix: Annotated[Listed, readable_by(parse_weights)] | None = _setting(
        "Data", "A weight for each DATA, such as 3,1. Default: their sizes."
    )
    skip_bad: bool | None = _setting("Data", "Leave out and count the records that cannot be used.")

    model: Annotated[Text, AfterValidator(_preset)] | None = _setting(
        "Model",
        "To fine-tune: a Hub name, a model folder or a run; with --lora, also a GGUF file or the name of a model in "
        f"Ollama. From scratch: {', '.join(PRESETS)}. Default: what suits the data and --time.",
    )
    objective: Literal[Objective, FeedbackKind] | None = _setting(
        "Model", "causal, masked or classify; dpo, orpo, kto or grpo. Default: the model's own, or dpo for pairs."
    )
    width: Extent | None = _setting("Model", "Size of a token's vector. Default, as below: the preset's.")
    layers: Annotated[Positive, Field(le=256)] | None = _setting("Model", "Number of blocks.")
    heads: Extent | None = _setting("Model", "Attention heads.")
    kv_heads: Extent | None = _setting("Model", "Key-value heads.")
    ff: Extent | None = _setting("Model", "Width of the MLP.")
    vocab: Extent | None = _setting("Model", "Rows of the embedding.")
    init_std: Rate | None = _setting("Model", "Spread of the initial weights. Default: from optimizer and width.")
    ternary: bool | None = _setting("Model", "Ternary weights and 8-bit activations (BitNet b1.58).")
    fully_ternary: bool | None = _setting("Model", "As --ternary, with embedding and head too, and group scales.")
    hadamard: Annotated[Literal[8, 4], BeforeValidator(parse_count)] | None = _setting(
        "Model", "As --ternary, with the Hadamard transform and activations of 8 or 4 bits."
    )
    ternary_ramp: Natural | None = _setting("Model", "Steps over which a float model is rounded. Default: half.")
    lora: Annotated[Positive, Field(le=4096)] | None = _setting(
        "Model", "Freeze the model, and train adapters of this rank."
    )
    lora_alpha: Rate | None = _setting(
        "Model", "An adapter is scaled by this over its rank. Default: twice the rank; for a few examples, 8 times."
    )
    lora_targets: Listed | None = _setting("Model", "Such as q_proj,v_proj. Default: every matrix of the blocks.")
    lora_layers: Extent | None = _setting(
        "Model", "Put adapters on the last N blocks only. Default: all; for a few examples, two thirds."
    )
    base_bits: Annotated[Literal[32, 8, 4], BeforeValidator(parse_count)] | None = _setting(
        "Model", "Of frozen weights, under --lora or to write text: 32, 8 (default) or 4. A GGUF file is used as it is."
    )
    teacher: Text | None = _setting("Model", "A model with the same tokenizer, whose predictions are learned too.")
    teacher_temperature: Rate | None = _setting("Model", "Softens both models' predictions. Default: 1.")
    teacher_weight: Annotated[Rate, Field(le=1)] | None = _setting("Model", "Its share of the loss. Default: 0.5.")
    from_: Text | None = _setting("Model", "RUN or RUN@STEP: branch from that run's checkpoint.")

    beta: Rate | None = _setting("Preferences and rewards", "For dpo, orpo and kto. Default: 0.1.")
    reward: Annotated[tuple[Annotated[Text, readable_by(parse_reward)], ...], BeforeValidator(as_list)] | None = (
        _setting("Preferences and rewards", "For grpo: exact, number, json or FILE.py:FUNCTION. Several are added up.")
    )
    group: Annotated[Positive, Field(ge=2, le=256)] | None = _setting(
        "Preferences and rewards", "For grpo: answers sampled for each prompt. Default: 8."
    )
    max_tokens: Extent | None = _setting("Preferences and rewards", "For grpo: in one answer. Default: 256.")

    factor_rank: Extent | None = _setting(
        "Factors and growth", "Train the blocks' matrices as factors of this rank. A smaller dense model learns faster."
    )
    sparse: Annotated[Rate, Field(le=0.5)] | None = _setting(
        "Factors and growth", "Also train this share of their entries, such as 0.03. It slows every step."
    )
    rank_schedule: RankSchedule | None = _setting(
        "Factors and growth", f"{', '.join(get_args(RankSchedule))}. Default: constant."
    )
    final_rank: Extent | None = _setting("Factors and growth", "Where it leads. Default: four times the first rank.")
    elastic: bool | None = _setting("Factors and growth", "Put idle and redundant directions to sleep.")
    review_every: Positive | None = _setting(
        "Factors and growth", "Steps between reviews of ranks and plateaus. Default: a tenth."
    )
    refactor_every: Positive | None = _setting("Factors and growth", "Steps between refactorizations. Default: never.")
    grow: Annotated[tuple[Annotated[str, readable_by(parse_growth)], ...], BeforeValidator(as_list)] | None = _setting(
        "Factors and growth", 'Such as "30%: width 512, 8 layers". May be repeated.'
    )

    steps: Count | None = _setting("Length", "Updates. Default: 20 tokens a parameter; to fine-tune, 3 epochs.")
    tokens: Count | None = _setting("Length", "Tokens to train on, such as 20M.")
    epochs: Annotated[Rate, Field(le=10**9)] | None = _setting("Length", "Passes over the data.")
    time: PositiveDuration | None = _setting(
        "Length", "Such as 8h: as many steps as fit, start-up included. It only shortens a fine-tune."
    )

    batch: Extent | None = _setting("Update", "Sequences or conversations per update. Default: the preset's, or 8.")
    seq: Extent | None = _setting("Update", "Most tokens in one of them. Default: the preset's, or 1,024.")
    optimizer: Optimizer | None = _setting(
        "Update", f"{', '.join(get_args(Optimizer))}. Default: muon where it is cheap, else adamw."
    )
    optimizer_rank: Extent | None = _setting(
        "Update", "For galore, galore-mini and apollo. Default: a quarter of the width."
    )
    error_feedback: bool | None = _setting("Update", "For galore-mini: carry over what the projection drops.")
    momentum: Annotated[Amount, Field(lt=1)] | None = _setting(
        "Update", "Adam's beta1, and Muon's momentum. Default: 0.9, and 0.95; less for a small batch or a few examples."
    )
    state_bits: Annotated[Literal[32, 8], BeforeValidator(parse_count)] | None = _setting(
        "Update", "Optimizer state: 32 (default) or 8."
    )
    weight_bits: Annotated[Literal[32, 16, 8], BeforeValidator(parse_count)] | None = _setting(
        "Update",
        "Weights and gradients: 32 (default) or 16. With --ternary from scratch, also 8: gradients then take 4.",
    )
    activation_bits: Annotated[Literal[32, 8], BeforeValidator(parse_count)] | None = _setting(
        "Update", "Stage inputs: 32 (default) or 8."
    )
    compression: Compression | None = _setting(
        "Update", f"Of gradients between processes: {', '.join(get_args(Compression))}."
    )
    compression_share: Annotated[Rate, Field(le=1)] | None = _setting(
        "Update", "Entries sent by top-k (default 0.05) or random-k (0.1)."
    )
    compression_rank: Extent | None = _setting("Update", "For powersgd. Default: 8.")
    sync_every: Annotated[Positive, Field(ge=2)] | None = _setting(
        "Update", "For a slow link: steps that each process takes alone, such as 25. Default --compression: 2-bit."
    )
    lr: Rate | None = _setting("Update", "Peak learning rate. Default: from optimizer, width and --ternary.")
    min_lr: Amount | None = _setting("Update", "Final learning rate. Default: a tenth of the peak.")
    warmup: StepsOrFraction | None = _setting(
        "Update", "Steps to reach the peak, or a fraction of the run such as 0.03. Default: a tenth, at most 500."
    )
    schedule: ScheduleKind | None = _setting("Update", "cosine (default), linear, constant or wsd (default for grpo).")
    cooldown: Annotated[Rate, Field(lt=1)] | None = _setting(
        "Update", "For wsd: the share of the steps after the warm-up in which the rate falls. Default: 0.2."
    )
    weight_decay: Amount | None = _setting("Update", "Decay of the matrices. Default: 0.1; to fine-tune, 0.")
    clip: Amount | None = _setting("Update", "Limit on the gradient's norm; 0 for none. Default: 1.")
    dropout: bool | None = _setting("Update", "Apply the dropout that the model's config asks for. Default: yes.")
    seed: Natural | None = _setting("Update", "Decides initial weights and data order. Default: 0.")

    out: Text | None = _setting("Place", "The run folder.")
    memory: Budget | None = _setting("Place", "Peak RAM, such as 700MB or 1.9GB. Default: what is free.")
    device: Literal["auto", "cpu", "cuda", "mps"] | None = _setting("Place", "auto (default), cpu, cuda or mps.")
    device_memory: Budget | None = _setting("Place", "Peak memory on the GPU. Default: what is free.")
    scratch: Text | None = _setting("Place", "Folder for what does not fit in RAM. Default: in the run.")
    cache: Text | None = _setting(
        "Place", "Folder for tokens and packed bases, shared between runs. Default: the run, and the user's cache."
    )
    threads: Annotated[Positive, Field(le=1024)] | None = _setting("Place", "Default: one for each core.")

    micro_batch: Positive | None = _setting("Speed", "Sequences computed at once. Default: planned.")
    precision: Literal["auto", "fp32", "int", "int8", "bf16", "fp16"] | None = _setting(
        "Speed", "Of the matrix products: fp32, int, int8, bf16 or fp16. Default: auto, the fastest on this hardware."
    )
    compile: bool | None = _setting("Speed", "On a GPU, fuse the work between the products with torch.compile.")
    recompute: bool | None = _setting("Speed", "Recompute every stage for the backward pass. Default: as needed.")

    eval_every: Natural | None = _setting("Care", "Steps between evaluations; 0 for none. Default: a tenth.")
    eval_tokens: Count | None = _setting("Care", "Most tokens in one evaluation. Default: a small share.")
    compare: bool | None = _setting("Care", "End a fine-tune with answers before and after it. Default: yes.")
    save_every: StepsOrDuration | None = _setting(
        "Care", "Steps, or a duration such as 30m; 0 saves only the best and the last. Default: 10m."
    )
    keep: Positive | None = _setting("Care", "Latest checkpoints kept beside the best. Default: 3, if they fit.")
    stop_at: Positive | None = _setting("Care", "Save and stop at this step. Not remembered.")
    deadline: Duration | None = _setting(
        "Care", "Such as 11h30m from the command's start: save, upload and stop by then."
    )
    mirror: Text | None = _setting("Care", "A path or URL to copy checkpoints to, and to continue from.")
    notify: Paths | None = _setting("Care", "An apprise URL to tell of alarms and of the end. Never stored.")
    probe: Paths | None = _setting("Care", "A prompt to continue at each evaluation. May be repeated.")
    track: Literal["wandb", "tensorboard"] | None = _setting("Care", "wandb or tensorboard.")
    rollback: bool | None = _setting("Care", "On a spike or a NaN, go back to the last checkpoint and skip the batch.")

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)

    def over(self, base: "Settings") -> "Settings":
        """These settings, with the gaps filled from `base`, but for its values that these contradict."""
        overruled: list[str] = []
        if any(getattr(self, name) for name in LENGTHS):
            overruled += LENGTHS
        if self.val:
            overruled.append("hold_out")
        if self.schedule == "constant":
            overruled.append("min_lr")
        if self.schedule not in (None, "wsd"):
            overruled.append("cooldown")
        if self.eval_every == 0:
            overruled += ["eval_tokens", "probe"]
        return base.changed(**dict.fromkeys(overruled) | self.given())


LENGTHS = ("steps", "tokens", "epochs", "time")
EXECUTION = tuple(name for name, field in Settings.model_fields.items() if field.title in ("Place", "Speed", "Care"))
# These name files that may move, so a resumed run compares their contents in place of their values.
_FINGERPRINTED = ("data", "val", "tokenizer", "columns", "skip_bad", "from_")
RECIPE = tuple(name for name in Settings.model_fields if name not in (*EXECUTION, *_FINGERPRINTED))

# A config file with all of these was written by a run.
_RESOLVED = {"width", "steps", "lr", "warmup", "weight_decay", "clip", "seed", "micro_batch", "save_every"}


def flag(name: str) -> str:
    return "DATA" if name == "data" else "--" + name.rstrip("_").replace("_", "-")


def is_written_by_a_run(settings: Settings) -> bool:
    """Of one from scratch. A setting that they lack then keeps the meaning that it had, whatever today's default."""
    return settings.given().keys() >= _RESOLVED


def read_config(path: Path) -> Settings:
    try:
        raw = path.read_bytes()
        values = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.\nCheck the path of the config file.") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML: {error}.\nWrite one `name = value` a line, in UTF-8.") from None
    if values.keys() >= _RESOLVED:  # the earliest runs had this value and did not write it down
        values = {"init_std": 0.02} | values
    if values.keys() >= _RESOLVED - {"width"} and not values.keys() & {"width", "keep_template"}:
        held_out = {} if "val" in values else {"hold_out": HELD_OUT}
        values = {"keep_template": True} | held_out | values  # likewise the earliest fine-tunes
    return Settings.parse(values, where=f"{path}: ")


def gather(values: Mapping[str, object], config: StrPath | None) -> Settings:
    """Flags or arguments, over the config file if there is one."""
    given = Settings.parse(values)
    if config is None:
        return given
    settings = given.over(read_config(Path(config)))
    require_named_code(settings.reward, given.reward, os.fspath(config))
    return settings
