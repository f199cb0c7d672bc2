"""The settings and tensors that most architectures share with Llama."""

import math
from dataclasses import dataclass

import numpy as np

from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.table.architecture import (
    Change,
    Derived,
    Either,
    Fixed,
    Indices,
    Key,
    Metadata,
    Options,
    Order,
    Place,
    Tensors,
    require,
)
from shoestring.models.gguf.table.header import Header

SLIDING = "sliding_attention"
FULL = "full_attention"
PATTERN = "attention.sliding_window_pattern"
# Ollama keeps vision, audio and draft models in the text model's file.
OTHER_MODELS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")


def _read_vocabulary(header: Header, _options: Options) -> Options:
    return {"vocab_size": header.shape("token_embd.weight")[0], "tie_word_embeddings": not header.has("output.weight")}


def read_blocks(header: Header) -> int:
    """Without those that only draft further tokens."""
    count = header.size("block_count")
    if count > len(header.file.tensors):
        raise header.damaged(f"it claims {count:,} blocks, and has {len(header.file.tensors)} tensors")
    drafting = header.typed("nextn_predict_layers", int, 0)
    if not 0 <= drafting < count:
        raise header.damaged(f"nextn_predict_layers is {drafting}")
    return count - drafting


def _write_heads(options: Options) -> Metadata:
    return {
        "attention.head_count": options["num_attention_heads"],
        "attention.head_count_kv": options["num_key_value_heads"],
        "attention.key_length": options["head_dim"],
        "attention.value_length": options["head_dim"],
    }


def _read_heads(header: Header, options: Options) -> Options:
    heads = header.size("attention.head_count")
    kv_heads = header.size("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise header.damaged(f"its {heads} heads cannot share {kv_heads} key heads")
    size = header.size("attention.key_length", options["hidden_size"] // heads)
    if header.size("attention.value_length", size) != size:
        raise header.unsupported("keys and values of different sizes")
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}


def _write_unwindowed(options: Options) -> Metadata:
    return {"context_length": min(options["max_position_embeddings"], options.get("sliding_window") or math.inf)}


VOCABULARY = Derived(lambda options: {"vocab_size": options["vocab_size"]}, _read_vocabulary)
BLOCKS = Derived(
    lambda options: {"block_count": options["num_hidden_layers"]},
    lambda header, _: {"num_hidden_layers": read_blocks(header)},
)
SIZES = (
    VOCABULARY,
    BLOCKS,
    Key("context_length", "max_position_embeddings"),
    Key("embedding_length", "hidden_size"),
)
HEADS = Derived(_write_heads, _read_heads)
FEED_FORWARD = Key("feed_forward_length", "intermediate_size")
EPSILON = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float)
SILU = Fixed("hidden_act", "silu", same=("swish",))
NO_BIASES = (Fixed("attention_bias", False), Fixed("mlp_bias", False))
# Where llama.cpp has no sliding window, it agrees with transformers only within the first one.
UNWINDOWED = Derived(_write_unwindowed, lambda _header, _options: {})
DECODER = (*SIZES, HEADS, FEED_FORWARD, EPSILON, SILU)


def period_of(layer_types: list[str]) -> int:
    """Every so many layers, the last has full attention."""
    is_full = [kind == FULL for kind in layer_types]
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    require(is_full == [(index + 1) % period == 0 for index in range(len(is_full))], "irregular layer_types")
    return period


@dataclass(frozen=True)
class SlidingLayers:
    """The window, and which layers have it."""

    period: int  # if the file does not say
    window: int = 0  # likewise; 0 is no window

    def write(self, options: Options) -> Metadata:
        if SLIDING not in options["layer_types"]:
            require(not self.window, "no sliding layers")
            return {}
        return {"attention.sliding_window": options["sliding_window"], PATTERN: period_of(options["layer_types"])}

    def read(self, header: Header, options: Options) -> Options:
        layers = options["num_hidden_layers"]
        if not header.typed("attention.sliding_window", int, self.window):
            return {"layer_types": [FULL] * layers}
        if isinstance(header.get(PATTERN), list):
            slides = header.sizes(PATTERN, layers)
        else:
            period = header.size(PATTERN, self.period)
            slides = [(index + 1) % period for index in range(layers)]
        return {
            "sliding_window": header.size("attention.sliding_window", self.window),
            "layer_types": [SLIDING if each else FULL for each in slides],
        }


def layers_with(header: Header, options: Options, tensor: str) -> list[bool]:
    return [header.has(f"blk.{index}.{tensor}") for index in range(options["num_hidden_layers"])]


def kv_heads_by_layer(options: Options) -> Metadata:
    """llama.cpp takes a layer without key heads for a recurrent one."""
    heads = options["num_key_value_heads"]
    return {"attention.head_count_kv": [heads if kind == FULL else 0 for kind in options["layer_types"]]}


def has_other_models(file: GgufFile) -> bool:
    return any(name.startswith(OTHER_MODELS) for name in file.tensors)


def renamed(file: GgufFile, names: dict[str, str]) -> Metadata:
    """The file's values of those keys, under new ones. Both follow the architecture's name."""
    pairs = ((f"{file.architecture}.{old}", f"{file.architecture}.{new}") for old, new in names.items())
    return {new: file.metadata[old] for old, new in pairs if old in file.metadata and new not in file.metadata}


def split_rule_if_unnamed(file: GgufFile, rule: str) -> Metadata:
    """Ollama's own code for some architectures has the rule built in, so its converter does not name it."""
    return {"tokenizer.ggml.pre": rule} if file.metadata.get("tokenizer.ggml.pre", "") in ("", "default") else {}


def interleaved(head_size: int) -> Order:
    """For Q and K where llama.cpp turns neighbouring rows together. transformers pairs the halves of a head."""
    return lambda count: np.arange(count).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def _first_half(count: int) -> Indices:
    return np.arange(count // 2)


def _second_half(count: int) -> Indices:
    return np.arange(count // 2, count)


def halves(first: str, second: str) -> tuple[Place, Place]:
    return Place(first, rows=_first_half), Place(second, rows=_second_half)


def at_start(_total: int, _own: int) -> int:
    return 0


def at_end(total: int, own: int) -> int:
    return total - own


PLUS_ONE = Change(lambda gain: gain + 1, lambda gain: gain - 1)  # transformers stores some norms less one
DECAY = Change(lambda a_log: -np.exp(a_log), lambda a: np.log(-a))  # of a state-space layer


def attention(order: Order | None = None) -> Tensors:
    """`order` is that of the rows of Q and K."""
    return {
        "self_attn.q_proj": Either(Place("attn_q", order), Place("attn_qkv", order, start=at_start)),
        "self_attn.k_proj": Either(
            Place("attn_k", order), Place("attn_qkv", order, start=lambda total, own: total - 2 * own)
        ),
        "self_attn.v_proj": Either("attn_v", Place("attn_qkv", start=at_end)),
        "self_attn.o_proj": "attn_output",
    }


def experts(module: str) -> Tensors:
    return {
        f"{module}.gate_up_proj": Either(halves("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps"),
        f"{module}.down_proj": "ffn_down_exps",
    }


ENDS: Tensors = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
NORMS: Tensors = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
QK_NORMS: Tensors = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
MLP: Tensors = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}


def llama_tensors(options: Options) -> Tensors:
    return {**ENDS, **NORMS, **attention(interleaved(options["head_dim"])), **MLP}
