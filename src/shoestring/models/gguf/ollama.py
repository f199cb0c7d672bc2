"""Finding a model in the local Ollama store: a manifest for each name, and blobs named by their digests."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from shoestring.errors import InputError
from shoestring.system.files import read_json

_NAME = re.compile(r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<user>\w[\w.-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?")
_DEFAULTS = {"host": "registry.ollama.ai", "user": "library", "model": "", "tag": "latest"}
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaModel:
    path: Path  # of its GGUF file
    layers: frozenset[str]  # the kinds that it has, such as "template" and "system"


def stores() -> list[Path]:
    """The user's own, and that of Ollama's service on Linux."""
    chosen = os.environ.get("OLLAMA_MODELS")
    if chosen:
        return [Path(os.path.expanduser(chosen))]
    return [Path(os.path.expanduser("~/.ollama/models")), Path("/usr/share/ollama/.ollama/models")]


def _child(folder: Path, name: str) -> Path:
    """Ollama ignores case in names."""
    try:
        names = os.listdir(folder)
    except OSError:
        return folder / name
    matches = sorted(other for other in names if other.lower() == name.lower())
    return folder / (matches[0] if matches and name not in matches else name)


def _find_manifest(name: str) -> tuple[Path, Path] | None:
    """Its store and its manifest."""
    parts = _NAME.fullmatch(name)
    if not parts or (parts["user"] and not parts["host"] and not parts["tag"]):  # OWNER/MODEL is on the Hub
        return None
    for store in stores():
        path = store / "manifests"
        for part, default in _DEFAULTS.items():
            path = _child(path, parts[part] or default)
        if os.path.isfile(path):
            return store, path
    return None


def _pull_again(name: str, cause: str) -> InputError:
    return InputError(f"Ollama's {name} {cause}.\nFetch it again with: ollama pull {shlex.quote(name)}")


def _blobs(name: str, store: Path, manifest: Path) -> dict[str, list[Path]]:
    """By the kind of layer."""
    layers = (read_json(manifest) or {}).get("layers")
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise _pull_again(name, f"has a damaged manifest, {manifest}")
    blobs: dict[str, list[Path]] = {}
    for layer in layers:
        digest = re.fullmatch(r"sha256[:-]([0-9a-fA-F]{64})", str(layer.get("digest")))
        if not digest:
            raise _pull_again(name, f"has a damaged manifest, {manifest}")
        kind = str(layer.get("mediaType")).removeprefix(_LAYER).partition(";")[0]
        blobs.setdefault(kind, []).append(store / "blobs" / f"sha256-{digest[1]}")
    return blobs


def _read_model(name: str, store: Path, manifest: Path) -> OllamaModel:
    blobs = _blobs(name, store, manifest)
    if "adapter" in blobs:
        raise InputError(
            f"Ollama's {name} has an ADAPTER, which Shoestring does not apply.\n"
            "Give the model that its Modelfile is FROM, or a merged one."
        )
    if len(blobs.get("model", ())) != 1:
        raise InputError(f"Ollama's {name} is not one GGUF file on this machine.\nGive a model that is.")
    path = blobs["model"][0]
    if not path.is_file():
        raise _pull_again(name, f"lacks its weights, {path}")
    return OllamaModel(path, frozenset(blobs))


def find(name: str) -> OllamaModel | None:
    """A file or folder of that name comes first."""
    if os.path.exists(os.path.expanduser(name)):
        return None
    found = _find_manifest(name)
    if found is None:
        return None
    try:
        return _read_model(name, *found)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.\nCheck its permissions.") from None


def remarks(name: str, model: OllamaModel, has_template: bool) -> list[str]:
    """What Ollama adds to the GGUF file, and Shoestring does not."""
    found = []
    if "template" in model.layers and has_template:
        found.append(f"Chats use the template in the GGUF file of {name}. Ollama's own Go template is not read.")
    elif "template" in model.layers:
        found.append(
            f"The GGUF file of {name} has no chat template, and Ollama's Go template is not read. "
            "For chats in the model's own format, give a newer GGUF file of it."
        )
    if "system" in model.layers:
        found.append(
            f"Ollama's system prompt for {name} is not used. "
            f"To use it, give --system the text from: ollama show --system {shlex.quote(name)}"
        )
    if "messages" in model.layers:
        found.append(f"The MESSAGE lines in the Modelfile of {name} are not used.")
    return found
