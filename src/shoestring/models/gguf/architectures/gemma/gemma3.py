"""Gemma 3: Gemma 2, with norms on Q and K, and with other rotary positions in the sliding layers."""

from shoestring.models.gguf.architectures.gemma.gemma2 import GEMMA, QueryScale, SoftCap, gemma_tensors
from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.table.architecture import Architecture, Derived, Fixed, Metadata, Options
from shoestring.models.gguf.table.common import (
    FEED_FORWARD,
    FULL,
    HEADS,
    SLIDING,
    SlidingLayers,
    has_other_models,
    renamed,
)
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary

_ROTARY = Rotary(("linear",), theta=1e6)
_LONG_CONTEXT = 131072  # of the 4B, 12B and 27B models, whose positions are stretched eight times
# Ollama's files have no template. As in Google's, a system prompt opens the first turn.
_TEMPLATE = (
    "{{ bos_token }}{% set has_system = messages[0]['role'] == 'system' %}"
    "{% for message in (messages[1:] if has_system else messages) %}"
    "{{ '<start_of_turn>' + ('model' if message['role'] == 'assistant' else 'user') + '\\n' }}"
    "{% if loop.first and has_system %}{{ messages[0]['content'] + '\\n\\n' }}{% endif %}"
    "{{ message['content'] | trim }}{{ '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def write_local_rope(options: Options) -> Metadata:
    rope = options["rope_parameters"][SLIDING]
    return {"rope.freq_base_swa": Rotary(()).metadata(rope, options["head_dim"])["rope.freq_base"]}


def read_local_rope(header: Header) -> Options:
    return {"rope_type": "default", "rope_theta": header.positive("rope.freq_base_swa", 10000.0)}


def _write_rope(options: Options) -> Metadata:
    return _ROTARY.metadata(options["rope_parameters"][FULL], options["head_dim"]) | write_local_rope(options)


def _read_rope(header: Header, options: Options) -> Options:
    return {"rope_parameters": {FULL: _ROTARY.parameters(header, options), SLIDING: read_local_rope(header)}}


def _from_ollama(file: GgufFile) -> Metadata:
    epsilon = "gemma3.attention.layer_norm_rms_epsilon"
    metadata = renamed(file, {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    if not (metadata or has_other_models(file) or epsilon not in file.metadata):
        return {}
    lacking: Metadata = {epsilon: 1e-6, "tokenizer.chat_template": _TEMPLATE}
    if file.metadata.typed("gemma3.context_length", int) >= _LONG_CONTEXT:
        lacking |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    metadata |= {key: value for key, value in lacking.items() if key not in file.metadata}
    metadata["tokenizer.ggml.add_space_prefix"] = False
    if file.metadata.get("gemma3.attention.sliding_window"):  # Google's models have no cap, whatever these files say
        metadata["gemma3.final_logit_softcapping"] = 0.0
    return metadata


GEMMA3 = Architecture(
    "gemma3",
    ("gemma3_text",),
    (
        *GEMMA,
        HEADS,
        FEED_FORWARD,
        SlidingLayers(period=6),
        QueryScale(layers_of_27b=62),
        SoftCap("final_logit_softcapping"),
        Fixed("use_bidirectional_attention", False),
        Derived(_write_rope, _read_rope),
    ),
    gemma_tensors,
    from_ollama=_from_ollama,
)
