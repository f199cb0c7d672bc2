"""What to say about a name that is no setting: a typo, or a name from transformers, TRL, PEFT, Axolotl or mlx-lm."""

import difflib
from collections.abc import Callable, Collection
from typing import NamedTuple


class Counterpart(NamedTuple):
    setting: str | None  # None if there is nothing to set
    remark: str = ""  # how it differs, or why there is none


_WHOLE_BATCH = "it counts the sequences of a whole update, over all processes and accumulation steps"
_OTHER_TOOLS = {
    "learning_rate": Counterpart("lr"),
    "min_learning_rate min_lr_rate min_lr_ratio lr_scheduler_kwargs": Counterpart("min_lr", "give the rate itself"),
    "lr_scheduler_type lr_scheduler lr_schedule": Counterpart("schedule", "cosine, linear, constant or wsd"),
    "warmup_steps num_warmup_steps": Counterpart("warmup"),
    "warmup_ratio": Counterpart("warmup", "it takes a fraction such as 0.03"),
    "num_train_epochs num_epochs n_epochs max_epochs": Counterpart("epochs"),
    "max_steps max_iters iters num_training_steps": Counterpart("steps"),
    "per_device_train_batch_size train_batch_size batch_size": Counterpart("batch", _WHOLE_BATCH),
    "gradient_accumulation_steps grad_accumulation_steps": Counterpart("batch", _WHOLE_BATCH),
    "micro_batch_size auto_find_batch_size": Counterpart("micro_batch", "by default it is chosen to fit in memory"),
    "max_length max_seq_length max_seq_len sequence_len block_size cutoff_len": Counterpart("seq"),
    "max_grad_norm gradient_clipping grad_clip": Counterpart("clip"),
    "optim": Counterpart("optimizer"),
    "data_seed": Counterpart("seed", "it also decides the order of the data"),
    "output_dir adapter_path run_name": Counterpart("out"),
    "model_name_or_path base_model base_model_name_or_path model_name model_id": Counterpart("model"),
    "tokenizer_name": Counterpart("tokenizer"),
    "dataset dataset_name datasets train_dataset train_file data_files": Counterpart("data"),
    "eval_dataset validation_file": Counterpart("val"),
    "dataset_text_field": Counterpart("columns", "give it text=NAME"),
    "system_prompt": Counterpart("system"),
    "cache_dir": Counterpart("cache"),
    "r lora_r lora_rank use_peft peft_type": Counterpart("lora", "give it the rank"),
    "target_modules lora_target_modules lora_target": Counterpart("lora_targets"),
    "layers_to_transform": Counterpart("lora_layers", "give it the number of last blocks"),
    "load_in_8bit": Counterpart("base_bits", "give it 8"),
    "load_in_4bit bnb_4bit_quant_type quantization_bit": Counterpart("base_bits", "give it 4"),
    "num_hidden_layers": Counterpart("layers"),
    "hidden_size": Counterpart("width"),
    "intermediate_size": Counterpart("ff"),
    "num_attention_heads": Counterpart("heads"),
    "num_key_value_heads": Counterpart("kv_heads"),
    "vocab_size": Counterpart("vocab"),
    "initializer_range": Counterpart("init_std"),
    "bf16 fp16 tf32 dtype torch_dtype mixed_precision": Counterpart("precision", "such as bf16"),
    "gradient_checkpointing activation_checkpointing grad_checkpoint": Counterpart("recompute"),
    "torch_compile": Counterpart("compile"),
    "use_cpu no_cuda device_map": Counterpart("device", "cpu, cuda or mps"),
    "eval_steps eval_strategy evaluation_strategy steps_per_eval": Counterpart("eval_every", "a number of steps"),
    "save_steps save_strategy": Counterpart("save_every", "a number of steps, or a duration"),
    "save_total_limit": Counterpart("keep"),
    "report_to": Counterpart("track", "wandb or tensorboard"),
    "max_new_tokens n_predict": Counterpart("max_tokens"),
    "do_sample": Counterpart("temperature", "0 is greedy"),
    "temp": Counterpart("temperature"),
    "lora_dropout attention_dropout": Counterpart(None, "only the dropout in the model's own config is applied"),
    "adam_beta1 adam_beta2 adam_epsilon": Counterpart(None, "the betas and epsilon are fixed"),
    "logging_steps logging_strategy logging_dir": Counterpart(None, "every step is logged to the run's metrics.jsonl"),
    "per_device_eval_batch_size eval_accumulation_steps": Counterpart(None, "evaluation is sized to fit in memory"),
    "load_best_model_at_end metric_for_best_model": Counterpart(None, "the checkpoint with the best loss is kept"),
    "resume_from_checkpoint": Counterpart(None, "the same command continues the run"),
    "packing sample_packing padding_free": Counterpart(None, "sequences are never padded"),
    "completion_only_loss assistant_only_loss mask_prompt train_on_inputs": Counterpart(
        None, "only the answers of a conversation are learned"
    ),
    "trust_remote_code": Counterpart(None, "a model's own code is never run"),
    "use_dora use_rslora modules_to_save rank_pattern alpha_pattern bias": Counterpart(None, "only plain LoRA is done"),
}
COUNTERPARTS = {name: counterpart for names, counterpart in _OTHER_TOOLS.items() for name in names.split()}


def advice(name: str, known: Collection[str], spell: Callable[[str], str]) -> str | None:
    """A sentence on what to write in place of `name`, if one of the `known` names is a likely match.

    Names have underscores. `spell` gives a known name as the user would write it.
    """
    usable = {
        other: counterpart
        for other, counterpart in COUNTERPARTS.items()
        if counterpart.setting is None or counterpart.setting in known
    }
    # A typo may be of our name or of another tool's. A weaker likeness misleads more often than it helps.
    nearest = difflib.get_close_matches(name.lower(), [*known, *usable], n=1, cutoff=0.8)
    if not nearest:
        return None
    if nearest[0] in known:
        return f"Did you mean {spell(nearest[0])}?"
    setting, remark = usable[nearest[0]]
    if setting is None:
        return f"Leave it out: {remark}." if nearest[0] == name else None
    if remark:
        return f"Use {spell(setting)} ({remark})."
    return f"Use {spell(setting)}."
