"""The one declaration of each setting. Its name is the same as a flag, in a config file and in Python."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from shoestring.errors import InputError
from shoestring.settings import RUN_FORMAT
from shoestring.settings.declaration import (
    Checked,
    Declaration,
    execution_setting,
    setting,
    shape_setting,
    task_setting,
)
from shoestring.settings.growth.events import parse_growth
from shoestring.settings.presets import PRESETS
from shoestring.settings.rewards import parse_reward
from shoestring.settings.units import parse_columns, parse_count, parse_weights
from shoestring.settings.values import (
    Amount,
    Count,
    Duration,
    Extent,
    Listed,
    MemorySize,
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
RankSchedule = Literal["constant", "linear", "cosine", "doubling", "plateau", "spectrum"]
ScheduleKind = Literal["cosine", "linear", "constant", "wsd"]
Share = Annotated[Rate, Field(le=1)]
Bits = BeforeValidator(parse_count)
Rewards = Annotated[tuple[Annotated[Text, readable_by(parse_reward)], ...], BeforeValidator(as_list)]
Growths = Annotated[tuple[Annotated[str, readable_by(parse_growth)], ...], BeforeValidator(as_list)]

_REWARDS = "Preferences and rewards"
_KNOWLEDGE = "Facts, and what the model knew"
_SEARCH = "Search and labels"
_GROWTH = "Factors and growth"
HELD_OUT = 0.05  # the usual share of the data


def _preset(name: str) -> str:
    return name.lower() if name.lower() in PRESETS else name


class Settings(Checked):
    """What was asked for. None means that it was left to the run, or to the defaults."""

    format: Annotated[Positive, Field(le=RUN_FORMAT)] | None = setting(
        None, "Of a config that a run wrote. A setting that such a config lacks is off.", on_resume="free"
    )

    data: Paths | None = setting(
        "Data", "Files, folders, globs and URLs. Default: Python's own source.", on_resume="compared"
    )
    val: Paths | None = setting(
        "Data", "Validation data. Default: see --hold-out.", "PATH", on_resume="compared", follows=("objective",)
    )
    hold_out: Annotated[Amount, Field(le=0.5)] | None = setting(
        "Data",
        "The share that is validated on, and not learned. Default: 0.05; 0 to fine-tune on little data.",
        "X",
        follows=("objective", "data"),
    )
    tokenizer: Text | None = setting(
        "Data", "bpe (default: train one), code, bytes, a path or a Hub name.", "NAME", on_resume="compared"
    )
    columns: Annotated[Listed, readable_by(parse_columns)] | None = setting(
        "Data",
        "prompt=A,response=B or prompt=A,chosen=B,rejected=C or text=A,label=B or query=A,passage=B or "
        "text=A,entities=B. Default: recognised by their names.",
        "LIST",
        on_resume="compared",
        follows=("data",),
    )
    system: Text | None = setting(
        "Data", "The system prompt of conversations without one. It is saved with the model.", "TEXT", follows=("data",)
    )
    keep_template: bool | None = setting("Data", "Use the model's chat template with no change to it.")
    mix: Annotated[Listed, readable_by(parse_weights)] | None = setting(
        "Data", "A weight for each DATA, such as 3,1. Default: their sizes.", "LIST", follows=("data",)
    )
    skip_bad: bool | None = setting(
        "Data", "Leave out and count the records that cannot be used.", on_resume="compared"
    )
    overlong: Literal["error", "cut", "skip"] | None = setting(
        "Data",
        "What to do with a record that does not fit in the model's context: error, cut (for embed and rerank) or skip.",
        "NAME",
        default="error",
    )

    model: Annotated[Text, AfterValidator(_preset)] | None = shape_setting(
        "To fine-tune: a Hub name, a model folder or a run; with --lora, also a GGUF file or the name of a model in "
        f"Ollama. From scratch: {', '.join(PRESETS)}. Default: what suits the data and --time.",
        "NAME",
    )
    objective: Text | None = setting("Model", "{tasks}. Default: what suits the model and the data.", "NAME")
    width: Extent | None = shape_setting("Size of a token's vector. Default, as below: the preset's.")
    layers: Annotated[Positive, Field(le=256)] | None = shape_setting("Number of blocks.")
    heads: Extent | None = shape_setting("Attention heads.")
    kv_heads: Extent | None = shape_setting("Key-value heads.")
    ff: Extent | None = shape_setting("Width of the MLP.")
    vocab: Extent | None = shape_setting("Rows of the embedding.")
    init_std: Rate | None = shape_setting("Spread of the initial weights. Default: from optimizer and width.", "X")
    ternary: bool | None = setting("Model", "Ternary weights and 8-bit activations (BitNet b1.58).")
    fully_ternary: bool | None = shape_setting("As --ternary, with embedding and head too, and group scales.")
    hadamard: Annotated[Literal[8, 4], Bits] | None = shape_setting(
        "As --ternary, with the Hadamard transform and activations of 8 or 4 bits."
    )
    ternary_ramp: Natural | None = setting(
        "Model", "Steps over which a float model is rounded. Default: half.", follows=("ternary",)
    )
    lora: Annotated[Positive, Field(le=4096)] | None = shape_setting(
        "Freeze the model, and train adapters of this rank."
    )
    lora_alpha: Rate | None = shape_setting(
        "An adapter is scaled by this over its rank. Default: twice the rank; under replay, mostly an eighth.",
        "X",
        needs="lora",
    )
    lora_targets: Listed | None = shape_setting(
        "Such as q_proj,v_proj. Default: every matrix of the blocks.", "LIST", needs="lora"
    )
    lora_layers: Extent | None = shape_setting(
        "Put adapters on the last N blocks only. Default: all; for a table of facts, about half.", needs="lora"
    )
    base_bits: Annotated[Literal[32, 8, 4], Bits] | None = setting(
        "Model",
        "Of frozen weights, under --lora or to write text: 32, 8 (default) or 4. A GGUF file is used as it is.",
        needs="lora",
    )
    teacher: Text | None = task_setting(
        "Model", "A model with the same tokenizer, whose predictions are learned too.", "NAME"
    )
    teacher_temperature: Rate | None = task_setting(
        "Model", "Softens both models' predictions.", "X", default=1.0, needs="teacher"
    )
    teacher_weight: Share | None = task_setting(
        "Model", "The teacher's share of the loss.", "X", default=0.5, needs="teacher"
    )
    from_: Text | None = setting(
        "Model", "RUN or RUN@STEP: branch from that run's checkpoint.", "RUN", on_resume="compared"
    )

    replay: Annotated[Amount, Field(le=0.9)] | None = setting(
        _KNOWLEDGE,
        "The share of each batch that holds a chat model to what its base would say; 0 for none. Default: 0.2.",
        "SHARE",
    )
    replay_weight: Rate | None = setting(
        _KNOWLEDGE,
        "Of the loss on replayed prompts. Default: 0.5 for a table of facts, 0.08 for a task under --lora, or else 1.",
        "X",
        follows=("objective",),
    )
    augment: Annotated[Natural, Field(le=1000)] | None = setting(
        _KNOWLEDGE,
        "Wordings made of each question of a table of facts; 0 for none. Default: one for each epoch.",
        follows=("objective", "data"),
    )
    decline: Text | None = task_setting(
        _KNOWLEDGE,
        "The answer to a question on a table's subject that the table does not answer. Default: by its language.",
        "TEXT",
    )

    beta: Rate | None = task_setting(_REWARDS, "For dpo, orpo and kto.", "X", default=0.1)
    sft_weight: Amount | None = task_setting(
        _REWARDS, "For dpo and kto: of the cross-entropy on the good answers, which keeps them.", "X", default=1.0
    )
    reward: Rewards | None = task_setting(
        _REWARDS,
        "For grpo: exact, number, json or FILE.py:FUNCTION. Several are added up.",
        "NAME",
    )
    group: Annotated[Positive, Field(ge=2, le=256)] | None = task_setting(
        _REWARDS, "For grpo: answers sampled for each prompt.", default=8
    )
    max_tokens: Extent | None = task_setting(_REWARDS, "For grpo: in one answer.", default=256)

    negatives: Annotated[Natural, Field(le=64)] | None = task_setting(
        _SEARCH, "For embed and rerank: wrong passages that come with each query. Default: 1, and 3 to rerank."
    )
    query_prompt: Text | None = task_setting(
        _SEARCH, 'For embed: goes before each query, such as "query: ". Default: the model\'s.', "TEXT"
    )
    passage_prompt: Text | None = task_setting(_SEARCH, "For embed: the same for each passage.", "TEXT")
    problem_type: Literal["single-label", "multi-label", "regression"] | None = task_setting(
        _SEARCH,
        "For classify: single-label, multi-label or regression. Default: what the labels look like.",
        "NAME",
        branch_keeps=True,
    )
    target_mean: Annotated[float, Field(allow_inf_nan=False)] | None = task_setting(
        _SEARCH, "For regression: the targets are learned less this. Default: their mean.", "X", branch_keeps=True
    )
    target_std: Rate | None = task_setting(
        _SEARCH, "And divided by this. Default: their standard deviation.", "X", branch_keeps=True
    )

    factor_rank: Extent | None = setting(
        _GROWTH,
        "Train the blocks' matrices as factors of this rank. A smaller dense model learns faster.",
        branch_keeps=True,
    )
    sparse: Annotated[Rate, Field(le=0.5)] | None = setting(
        _GROWTH, "Also train this share of their entries, such as 0.03. It slows every step.", "X"
    )
    rank_schedule: RankSchedule | None = setting(
        _GROWTH, f"{', '.join(get_args(RankSchedule))}. Default: constant.", "NAME"
    )
    final_rank: Extent | None = setting(
        _GROWTH, "Where it leads. Default: four times the first rank.", follows=("rank_schedule",)
    )
    elastic: bool | None = setting(_GROWTH, "Prune idle and redundant directions, to revive them later.")
    review_every: Positive | None = setting(
        _GROWTH,
        "Steps between reviews of ranks and plateaus. Default: a tenth.",
        follows=("rank_schedule", "elastic", "grow"),
    )
    refactor_every: Positive | None = setting(_GROWTH, "Steps between refactorizations. Default: never.")
    grow: Growths | None = setting(_GROWTH, 'Such as "30%: width 512, 8 layers". May be repeated.', "TEXT")

    steps: Count | None = task_setting("Length", "Updates. Default: 20 tokens a parameter; to fine-tune, 3 epochs.")
    tokens: Count | None = task_setting("Length", "Tokens to train on, such as 20M.")
    epochs: Annotated[Rate, Field(le=10**9)] | None = task_setting("Length", "Passes over the data.", "X")
    time: PositiveDuration | None = task_setting(
        "Length", "Such as 8h: as many steps as fit, start-up included. It only shortens a fine-tune.", "TIME"
    )

    batch: Extent | None = task_setting("Update", "Sequences or conversations per update. Default: the preset's, or 8.")
    seq: Extent | None = setting(
        "Update", "Most tokens in one of them. Default: the preset's; or 1,024, and more if needed."
    )
    optimizer: Optimizer | None = setting(
        "Update", f"{', '.join(get_args(Optimizer))}. Default: muon where it is cheap, else adamw.", "NAME"
    )
    optimizer_rank: Extent | None = setting(
        "Update", "For galore, galore-mini and apollo. Default: a quarter of the width.", follows=("optimizer",)
    )
    error_feedback: bool | None = setting(
        "Update", "For galore-mini: carry over what the projection drops.", follows=("optimizer",)
    )
    momentum: Annotated[Amount, Field(lt=1)] | None = setting(
        "Update",
        "Adam's beta1, and Muon's momentum. Default: 0.9, and 0.95; less for a small batch or a table of facts.",
        "X",
        follows=("objective", "optimizer"),
    )
    state_bits: Annotated[Literal[32, 8], Bits] | None = setting("Update", "Optimizer state: 32 or 8.", default=32)
    weight_bits: Annotated[Literal[32, 16, 8], Bits] | None = setting(
        "Update",
        "Weights and gradients: 32 or 16. With --ternary from scratch, also 8: gradients then take 4.",
        default=32,
    )
    activation_bits: Annotated[Literal[32, 16, 8], Bits] | None = setting(
        "Update",
        "Kept for the backward pass: 32, 16 (gated MLPs; the default on a packed base) or 8 (stage inputs).",
        default=32,
    )
    compression: Compression | None = setting(
        "Update", f"Of gradients between processes: {', '.join(get_args(Compression))}.", "NAME"
    )
    compression_share: Share | None = setting(
        "Update", "Entries sent by top-k (default 0.05) or random-k (0.1).", "X", follows=("compression",)
    )
    compression_rank: Extent | None = setting("Update", "For powersgd. Default: 8.", follows=("compression",))
    sync_every: Annotated[Positive, Field(ge=2)] | None = setting(
        "Update", "For a slow link: steps that each process takes alone, such as 25. Default --compression: 2-bit."
    )
    lr: Rate | None = setting(
        "Update",
        "Peak learning rate. Default: from optimizer, width and --ternary.",
        "X",
        follows=("objective", "optimizer", "ternary"),
    )
    min_lr: Amount | None = setting(
        "Update",
        "Final learning rate. Default: a tenth of the peak.",
        "X",
        follows=("objective", "optimizer", "ternary", "lr"),
    )
    warmup: StepsOrFraction | None = task_setting(
        "Update", "Steps to reach the peak, or a fraction of the run such as 0.03. Default: a tenth, at most 500."
    )
    schedule: ScheduleKind | None = task_setting(
        "Update", "cosine, linear, constant or wsd, which grpo takes.", "NAME", default="cosine"
    )
    cooldown: Annotated[Rate, Field(lt=1)] | None = task_setting(
        "Update", "For wsd: the share of the steps after the warm-up in which the rate falls. Default: 0.2.", "X"
    )
    weight_decay: Amount | None = setting("Update", "Decay of the matrices. Default: 0.1; to fine-tune, 0.", "X")
    clip: Amount | None = setting("Update", "Limit on the gradient's norm; 0 for none.", "X", default=1.0)
    dropout: bool | None = task_setting("Update", "Apply the dropout that the model's config asks for. Default: yes.")
    seed: Natural | None = setting("Update", "Decides initial weights and data order.", default=0)

    out: Text | None = execution_setting("Place", "The run folder.", "PATH")
    memory: MemorySize | None = execution_setting(
        "Place", "Peak RAM, such as 700MB or 1.9GB. Default: what is free.", "SIZE"
    )
    device: Literal["auto", "cpu", "cuda", "mps"] | None = execution_setting(
        "Place", "auto (default), cpu, cuda or mps.", "NAME"
    )
    device_memory: MemorySize | None = execution_setting(
        "Place", "Peak memory on the GPU. Default: what is free.", "SIZE"
    )
    scratch: Text | None = execution_setting(
        "Place", "Folder for what does not fit in RAM. Default: in the run.", "PATH"
    )
    cache: Text | None = execution_setting(
        "Place",
        "Folder for tokens and packed bases, shared between runs. Default: the run, and the user's cache.",
        "PATH",
    )
    threads: Annotated[Positive, Field(le=1024)] | None = execution_setting("Place", "Default: one for each core.")

    micro_batch: Positive | None = execution_setting(
        "Speed", "Sequences computed at once. Default: planned.", follows=("objective", "grow", "batch", "seq")
    )
    precision: Literal["auto", "fp32", "int", "int8", "bf16", "fp16", "fp8"] | None = execution_setting(
        "Speed",
        "Of the matrix products: fp32, int, int8, bf16, fp16, fp8, or auto for the fastest on this hardware.",
        "NAME",
        default="auto",
        follows=("ternary",),
    )
    compile: bool | None = execution_setting(
        "Speed", "On a GPU, fuse the work between the products with torch.compile."
    )
    recompute: bool | None = execution_setting(
        "Speed", "Recompute every stage for the backward pass. Default: as needed."
    )

    eval_every: Natural | None = execution_setting(
        "Care", "Steps between evaluations; 0 for none. Default: a tenth.", follows=("objective",)
    )
    eval_tokens: Count | None = execution_setting(
        "Care", "Most tokens in one evaluation. Default: a small share.", follows=("objective",)
    )
    compare: bool | None = execution_setting("Care", "End a fine-tune with answers before and after it. Default: yes.")
    save_every: StepsOrDuration | None = execution_setting(
        "Care", "Steps, or a duration such as 30m; 0 saves only the best and the last.", default="10m"
    )
    keep: Positive | None = execution_setting(
        "Care", "Latest checkpoints kept beside the best. Default: 3, if they fit."
    )
    stop_at: Positive | None = execution_setting("Care", "Save and stop at this step. Not remembered.")
    deadline: Duration | None = execution_setting(
        "Care", "Such as 11h30m from the command's start: save, upload and stop by then.", "TIME"
    )
    mirror: Text | None = execution_setting(
        "Care", "A path or URL to copy checkpoints to, and to continue from.", "URL"
    )
    notify: Paths | None = execution_setting(
        "Care", "An apprise URL to tell of alarms and of the end. Never stored.", "URL"
    )
    probe: Paths | None = execution_setting("Care", "A prompt to continue at each evaluation. May be repeated.", "TEXT")
    track: Literal["wandb", "tensorboard"] | None = execution_setting("Care", "wandb or tensorboard.", "NAME")
    rollback: bool | None = execution_setting(
        "Care", "On a spike or a NaN, go back to the last checkpoint and skip the batch."
    )

    @property
    def is_tuning(self) -> bool:
        return self.model is not None and self.model not in PRESETS

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)

    def with_defaults(self, **values: object) -> Self:
        """Fill in those of these settings that have no value yet."""
        return self.changed(**{name: value for name, value in values.items() if getattr(self, name) is None})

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
        return Settings.model_construct(**base.given() | dict.fromkeys(overruled) | self.given())


LENGTHS = ("steps", "tokens", "epochs", "time")
SHAPE_SETTINGS = ("width", "layers", "heads", "kv_heads", "ff", "vocab")
DECLARATIONS = {
    name: next(each for each in field.metadata if isinstance(each, Declaration))
    for name, field in Settings.model_fields.items()
}
FLAGS = tuple(name for name, declared in DECLARATIONS.items() if declared.group)
EXECUTION = tuple(name for name in FLAGS if DECLARATIONS[name].on_resume == "free")
RECIPE = tuple(name for name in FLAGS if DECLARATIONS[name].on_resume == "fixed")


def read_config(path: Path) -> Settings:
    try:
        raw = path.read_bytes()
        values = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.\nCheck the path of the config file.") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML: {error}.\nWrite one `name = value` a line, in UTF-8.") from None
    return Settings.parse(values, where=f"{path}: ")
