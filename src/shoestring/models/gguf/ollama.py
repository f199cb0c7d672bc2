"""Finding a model in the local Ollama store: a manifest for each name, and blobs named by their digests.

Since Ollama 0.40 a name lies in manifests-v2/, and may stand for a list of manifests, one for each runner.
"""

import contextlib
import itertools
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.system.files import read_json

_NAME = re.compile(r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<user>\w[\w.-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?")
_DEFAULTS = {"user": "library", "model": "", "tag": "latest"}
_LAYOUTS = ("manifests-v2", "manifests")  # in the order in which Ollama looks
_PUBLIC_HOSTS = ("registry.ollama.ai", "ollama.com")  # two names of one host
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
    host = parts["host"]
    hosts = [host] if host and host.lower() not in _PUBLIC_HOSTS else _PUBLIC_HOSTS
    for store, layout, host in itertools.product(stores(), _LAYOUTS, hosts):
        path = _child(store / layout, host)
        for part, default in _DEFAULTS.items():
            path = _child(path, parts[part] or default)
        if os.path.isfile(path) or os.path.islink(path):
            return store, path
    return None


def _pull_again(name: str, cause: str) -> InputError:
    return InputError(f"Ollama's {name} {cause}.\nFetch it again with: ollama pull {shlex.quote(name)}")


class _DamagedManifest(Exception):
    pass


def _entries(manifest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = manifest.get(key)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise _DamagedManifest
    return entries


def _blob(store: Path, entry: dict[str, Any]) -> Path:
    digest = re.fullmatch(r"sha256[:-]([0-9a-fA-F]{64})", str(entry.get("digest")))
    if not digest:
        raise _DamagedManifest
    return store / "blobs" / f"sha256-{digest[1]}"


def _blobs(store: Path, manifest: dict[str, Any]) -> dict[str, list[Path]]:
    """By the kind of layer."""
    blobs: dict[str, list[Path]] = {}
    for layer in _entries(manifest, "layers"):
        kind = str(layer.get("mediaType")).removeprefix(_LAYER).partition(";")[0]
        blobs.setdefault(kind, []).append(_blob(store, layer))
    return blobs


def _variants(store: Path, manifest: dict[str, Any]) -> list[dict[str, list[Path]]]:
    """The blobs of each manifest that has been pulled, with llama.cpp's first."""
    if not manifest.get("manifests"):
        return [_blobs(store, manifest)]
    children = sorted(_entries(manifest, "manifests"), key=lambda child: child.get("runner") != "llamacpp")
    pulled = (child if child.get("layers") else read_json(_blob(store, child)) for child in children)
    return [_blobs(store, child) for child in pulled if child]


def _read_model(name: str, store: Path, manifest: Path) -> OllamaModel:
    try:
        variants = _variants(store, read_json(manifest) or {})
    except _DamagedManifest:
        raise _pull_again(name, f"has a damaged manifest, {manifest}") from None
    as_gguf = [blobs for blobs in variants if len(blobs.get("model", ())) == 1]
    blobs = next((blobs for blobs in as_gguf if blobs["model"][0].is_file()), None)
    if blobs is None and any("tensor" in each for each in variants):
        raise InputError(
            f"Ollama's {name} is on this machine only in the format of MLX, not as a GGUF file.\n"
            "Give the model's name on the Hub, or a GGUF file of it."
        )
    if blobs is None and as_gguf:
        raise _pull_again(name, f"lacks its weights, {as_gguf[0]['model'][0]}")
    if blobs is None:
        raise InputError(f"Ollama's {name} is not one GGUF file on this machine.\nGive a model that is.")
    if "adapter" in blobs:
        raise InputError(
            f"Ollama's {name} has an ADAPTER, which Shoestring does not apply.\n"
            "Give the model that its Modelfile is FROM, or a merged one."
        )
    return OllamaModel(blobs["model"][0], frozenset(blobs))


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


def _short_name(host: str, user: str, model: str, tag: str) -> str:
    """As `ollama list` shows it."""
    if host.lower() not in _PUBLIC_HOSTS:
        return f"{host}/{user}/{model}:{tag}"
    return f"{model}:{tag}" if user == _DEFAULTS["user"] else f"{user}/{model}:{tag}"


def names() -> list[str]:
    """Of the models that `find` gives."""
    listed: set[str] = set()
    for store, layout in itertools.product(stores(), _LAYOUTS):
        with contextlib.suppress(OSError):
            listed.update(_short_name(*path.parts[-4:]) for path in (store / layout).glob("*/*/*/*"))
    found = []
    for name in sorted(listed):
        with contextlib.suppress(InputError):
            if find(name):
                found.append(name)
    return found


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
