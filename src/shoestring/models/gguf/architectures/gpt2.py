"""GPT-2."""

from shoestring.models.gguf.table.architecture import Architecture, Derived, Fixed, Key, Options, Tensors
from shoestring.models.gguf.table.common import VOCABULARY, read_blocks


def _tensors(_options: Options) -> Tensors:
    return {
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_f": "output_norm",
        "lm_head": "output",
        "ln_1": "attn_norm",
        "ln_2": "ffn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }


GPT2 = Architecture(
    "gpt2",
    ("gpt2",),
    (
        VOCABULARY,
        Derived(
            lambda options: {"block_count": options["n_layer"]}, lambda header, _: {"n_layer": read_blocks(header)}
        ),
        Key("context_length", "n_positions"),
        Key("embedding_length", "n_embd"),
        Key("feed_forward_length", "n_inner"),
        Key("attention.head_count", "n_head"),
        Key("attention.layer_norm_epsilon", "layer_norm_epsilon", float),
        Fixed("activation_function", "gelu_new"),
    ),
    _tensors,
)
