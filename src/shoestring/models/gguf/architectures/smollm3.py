"""SmolLM3: Llama, without rotary positions in every fourth layer."""

from shoestring.models.gguf.table.architecture import Architecture, Derived, Fixed, Metadata, Options, require
from shoestring.models.gguf.table.common import DECODER, NO_BIASES, llama_tensors
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary


def _turning(options: Options) -> list[int]:
    return [int((index + 1) % 4 != 0) for index in range(options["num_hidden_layers"])]


def _write_layers(options: Options) -> Metadata:
    require(options["no_rope_layers"][: options["num_hidden_layers"]] == _turning(options), "those no_rope_layers")
    return {}


def _read_layers(header: Header, options: Options) -> Options:
    if header.get("attention.rope_pattern") not in (None, _turning(options)):
        raise header.unsupported("that attention.rope_pattern")
    return {"no_rope_layers": _turning(options)}


SMOLLM3 = Architecture(
    "smollm3",
    ("smollm3",),
    (*DECODER, *NO_BIASES, Fixed("use_sliding_window", False), Rotary(), Derived(_write_layers, _read_layers)),
    llama_tensors,
)
