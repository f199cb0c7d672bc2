"""Tiny random models of any type in transformers, and our loss and gradients on them beside transformers' own."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.engine.step import Engine
from shoestring.models.build import build_model
from shoestring.models.hf_config import from_hf_config
from shoestring.models.loading import adopt_weights
from shoestring.planning.cost_model import Choice, CostModel
from shoestring.planning.plan import Job
from shoestring.settings.run_config import OptimizerConfig
from shoestring.store.store import Store

TYPES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
VOCAB = 352
LENGTHS = (19, 6, 33, 12)
_LAYERS = 4
_MOST_PARAMETERS = 30_000_000
_SIZES = {
    "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim embed_dim lru_width": 64,
    "input_embedding_size output_embedding_size attention_hidden_size pooler_hidden_size block_dim conv_dim": 64,
    "hidden_size_global": 64,
    "intermediate_size ffn_dim n_inner d_ff hidden_dim decoder_ffn_dim encoder_ffn_dim dff dim_ff ffn_hidden_size": 96,
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size mlp_dim block_ff_dim": 96,
    "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": _LAYERS,
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads linear_num_key_heads num_global_key_value_heads": 2,
    "linear_num_value_heads linear_num_heads index_n_heads": 4,
    "head_dim global_head_dim v_head_dim d_head kv_channels linear_key_head_dim linear_value_head_dim": 16,
    "linear_head_dim index_head_dim q_lora_rank kv_lora_rank hidden_size_per_layer_input": 16,
    "mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size local_attention": 8,
    "mamba_n_heads mamba_num_heads": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers num_expert_group": 1,
    "vocab_size vocab_size_per_layer_input": VOCAB,
    "max_position_embeddings n_positions": 256,
}
_SPECIAL: dict[str, dict[str, Any]] = {
    "gemma4_text": {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "bert-generation": {"is_decoder": True},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 128, "attn_layer_period": 2, "attn_layer_offset": 1},
    "qwen3_moe": {"num_experts": 8},
    **{name: {"unpadded_vocab_size": VOCAB, "swa_head_dim": 16} for name in ("inkling2_text", "inkling2_loop_text")},
    "kolibri1_1": {"index_num_heads": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_layers": 2, "use_cache": False},
    "dots3_note_text": {"shared_experts_intermediate_size": 32, "head_dim": 16}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 16, "swa_kv_lora_rank": 16}
    | {"swa_head_dim": 16, "swa_qk_nope_head_dim": 8, "swa_v_head_dim": 16},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2, "num_layers": 2, "qk_head_dim": 16},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "hash_seed": 0}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0, "local_attn_chunk_length": 64},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "rwkv": {"use_cache": False},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 2, "num_heads": 2, "use_cache": False},
    "esmc": {"num_key_value_heads": 4},
    "luke": {"entity_vocab_size": 16},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "longformer": {"attention_window": 8},
    "big_bird": {"attention_type": "original_full"},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
}


def _shrunk(default: Any) -> dict[str, Any]:
    """The arguments that make a config of that class tiny."""
    sizes = {name: size for names, size in _SIZES.items() for name in names.split()}
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    current = vars(default)
    values = {name: sizes[name] for name in declared if name in sizes and (current.get(name) or name.endswith("heads"))}
    if "kv_lora_rank" in values:  # latent attention
        values.pop("head_dim", None)
        values["num_key_value_heads"] = 4
    depth = getattr(default, "num_hidden_layers", None)
    for name, value in current.items():
        if name in declared and isinstance(value, list | tuple) and len(value) == depth and name not in values:
            kinds = list({json.dumps(each): each for each in value}.values())
            values[name] = (kinds * _LAYERS)[:_LAYERS]
        elif name in declared and name.endswith("_token_id") and isinstance(value, int) and value >= VOCAB:
            values[name] = 1 if name == "pad_token_id" else VOCAB - 1 - len(name) % 8
        elif isinstance(value, transformers.PreTrainedConfig):
            values[name] = _shrunk(value) | {"model_type": value.model_type}
    return values | _SPECIAL.get(default.model_type, {})


def tiny_config(model_type: str, objective: str, **changes: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    values = _shrunk(config_class(**copy.deepcopy(_SPECIAL.get(model_type, {})) if model_type == "esm" else {}))
    config = config_class(**copy.deepcopy(values | changes))
    if objective == "causal" and model_type in TYPES["masked"]:
        setattr(config, "causal" if hasattr(config, "causal") else "is_decoder", True)
    return config


def tiny_model(model_type: str, objective: str, model_class: Any = None, **changes: Any) -> Any:
    """Every weight is random, gains and biases too."""
    model_class = model_class or getattr(transformers, TYPES[objective][model_type])
    config = tiny_config(model_type, objective, **changes)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := model_class(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    for parameter in model.parameters():
        parameter.data += 0.08 * torch.randn_like(parameter)
    return model.eval()


def random_batch(objective: str) -> Batch:
    chance = np.random.default_rng(0)
    samples = [Sample.of(chance.integers(4, 300, length + 1)) for length in LENGTHS]
    for sample in samples:
        sample.targets_S[chance.random(len(sample.ids_S)) < (0.6 if objective == "masked" else 0.2)] = IGNORED
    return Batch(samples)


def their_gradients(model: Any, batch: Batch) -> tuple[float, dict[str, torch.Tensor]]:
    """One sample at a time."""
    model.train(model.config.model_type == "reformer")  # which has no backward pass otherwise
    total = 0.0
    for sample in batch:
        ids = torch.from_numpy(sample.ids_S)[None]
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0]
        targets = torch.from_numpy(sample.targets_S)
        loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
        (loss / len(batch.targets)).backward()
        total += float(loss.detach()) / len(batch.targets)
    return total, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def our_engine(folder: Path, **changes: Any) -> Engine:
    """It takes two samples at once, and computes half of its stages again."""
    config = dataclasses.replace(from_hf_config(json.loads((folder / "config.json").read_text()), folder), **changes)
    job = Job(build_model(config), OptimizerConfig("adamw"), len(LENGTHS), max(LENGTHS))
    cost_model = CostModel(job, 2)
    choice = Choice(len(job.stages) // 2, 2**40, 0)
    store = Store()
    adopt_weights(job.weights, folder.glob("*.safetensors"), config, store, folder)
    return Engine(job, store, cost_model.plan(choice, cost_model.count(choice.recomputed), baseline_rss=0))


def _ours_by_their_names(engine: Engine, model: Any) -> dict[str, torch.Tensor]:
    """Each of our experts is a weight of its own."""
    gradients = {w.spec.name: engine.store.read(w.gradient, w.spec.rows) for w in engine.model.trained}
    for name, parameter in model.named_parameters():
        module, _, matrix = name.rpartition(".")
        if f"{module}.0.{matrix}.weight" in gradients:
            stack = torch.stack([gradients.pop(f"{module}.{i}.{matrix}.weight") for i in range(len(parameter))])
            gradients[name] = stack.mT if model.get_submodule(module).is_transposed else stack
    return gradients


def differences(
    engine: Engine, model: Any, batch: Batch, theirs: tuple[float, dict[str, torch.Tensor]]
) -> tuple[float, float]:
    """In the loss, and in the worst gradient as a share of its size."""
    loss = engine.gradients(batch, 1).loss
    ours = _ours_by_their_names(engine, model)
    their_loss, expected = theirs
    least = 1e-3 * max(float(each.norm()) for each in expected.values())  # some are zero but for rounding
    frozen = {weight.spec.name for weight in engine.model.weights if weight.frozen}
    errors = []
    for name in (expected.keys() | ours.keys()) - frozen:
        found, wanted = (each.get(name, torch.zeros(1)).flatten() for each in (ours, expected))
        errors.append(float((found - wanted).norm()) / max(float(wanted.norm()), least))
    return abs(loss - their_loss), float(np.max(errors))
