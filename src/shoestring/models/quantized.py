"""Folders that bitsandbytes, AWQ, GPTQ or MLX has quantized. We read none, so the user is sent to the original."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoestring.data import hub
from shoestring.errors import InputError

_BITSANDBYTES_SUFFIX = re.compile(r"(-unsloth)?-bnb-[48]bit$")
_SUFFIX = re.compile(r"[-_.](bnb|awq|gptq|mlx|fp8|int[48]|\d-?bits?|w\da\d+)([-_.].*)?$", re.IGNORECASE)
_BASE_MODEL = re.compile(r"""^base_model:\s*(?:-\s*)?\[?["']?([\w.-]+/[\w.-]+)""", re.MULTILINE)


def without_bitsandbytes(name: str) -> str:
    """Unsloth, whose models most tutorials name, publishes each in 16 bits too, without the suffix."""
    return _BITSANDBYTES_SUFFIX.sub("", name) if hub.looks_like_a_name(name) else name


def _quantizer(values: Mapping[str, Any]) -> str | None:
    """How a message names it."""
    quantization = values.get("quantization_config") or values.get("quantization")
    if not isinstance(quantization, dict) or quantization.get("quant_method") == "bitnet":
        return None
    if method := quantization.get("quant_method"):
        return f"quant_method = {method!r}"
    return "bitsandbytes" if "load_in_4bit" in quantization or "load_in_8bit" in quantization else "MLX"


def _in_its_card(folder: Path, name: str) -> str | None:
    if not Path(name).expanduser().exists() and not (folder / "README.md").exists():
        with contextlib.suppress(InputError):
            hub.fetch(name, ["README.md"], folder.name)
    try:
        found = _BASE_MODEL.search((folder / "README.md").read_text(encoding="utf-8", errors="replace"))
    except OSError:
        return None
    return found[1] if found else None


def _original(values: Mapping[str, Any], folder: Path, name: str) -> str:
    """How a message names it."""
    if (unquantized := without_bitsandbytes(name)) != name:
        return unquantized
    recorded = str(values.get("_name_or_path", ""))
    for candidate in (_in_its_card(folder, name), without_bitsandbytes(recorded)):
        if candidate and candidate != name and hub.looks_like_a_name(candidate) and not _SUFFIX.search(candidate):
            return candidate
    model = Path(name).name
    return f"the original {_SUFFIX.sub('', model)}" if _SUFFIX.search(model) else "the model that it was made from"


def refuse_if_quantized(values: Mapping[str, Any], folder: Path, name: str) -> None:
    """`values` are those of its config.json."""
    if quantizer := _quantizer(values):
        raise InputError(
            f"{name} is quantized with {quantizer}, which Shoestring cannot read.\n"
            f"Give {_original(values, folder, name)} instead, or a GGUF file of it. "
            "To train it in 4 bits, add --lora 16 --base-bits 4."
        )
