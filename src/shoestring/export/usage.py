"""How to run an export: the files that go beside a GGUF file, and the commands to give next."""

import contextlib
import itertools
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from shoestring.data.hub import CONFIG
from shoestring.export.gguf.ollama import modelfile
from shoestring.export.hf import model as hf
from shoestring.models.gguf import ollama
from shoestring.models.saved import ModelFiles
from shoestring.system.files import write_text

_USUAL_CONTEXT = 4096  # tokens in Ollama, unless the run trained on longer examples


class Usage(NamedTuple):
    lines: tuple[str, ...]  # for a person
    modelfile: Path | None = None
    base: Path | None = None  # the local file or folder that an adapter goes with


def _write_beside(out: Path, suffix: str, text: str, *preferred: str) -> Path:
    """Never over another file."""
    numbered = (f"{out.stem}.{number}.{suffix}" for number in itertools.count(2))
    names = itertools.chain(preferred, [f"{out.stem}.{suffix}"], numbered)
    path = next(p for p in map(out.with_name, names) if not p.exists() or p.read_bytes() == text.encode())
    write_text(path, text)
    return path


def _base_export(saved: ModelFiles, format: str, base: Path) -> list[str]:
    command = ["shoestring", "export", saved.metadata["base"], "--format", format, "--out", str(base)]
    return [] if base.exists() else [f"First export its base: {shlex.join(command)}"]


def _from_modelfile(path: Path, out: Path) -> str:
    """Ollama takes a path from the Modelfile's folder. So the file names no more of this machine than it must."""
    with contextlib.suppress(ValueError):  # on another drive
        return "./" + Path(os.path.relpath(path.parent.resolve() / path.name, out.parent.resolve())).as_posix()
    return str(path)


def _gguf_base(saved: ModelFiles, out: Path) -> tuple[Path, str]:
    """The file that an adapter goes with, and what the Modelfile calls it."""
    name = str(saved.metadata["base"])
    if not saved.config.ggml_types:
        base = out.with_name(f"{out.stem}-base.gguf")
        return base, f"./{base.name}"
    base = saved.files[0].absolute()  # the run's own copy, which is known to be unchanged
    return base, name if ollama.find(name) else _from_modelfile(base, out)


def gguf_usage(saved: ModelFiles, out: Path, *, adapter: bool) -> Usage:
    """Write the Modelfile. An adapter holds no chat template, so that gets a file too."""
    tokenizer = saved.tokenizer
    template = tokenizer.config.get("chat_template")
    trained_seq = saved.metadata["settings"].seq if saved.metadata else None
    context = min(saved.config.unwindowed_seq_len, max(_USUAL_CONTEXT, trained_seq or 0))
    base, source = _gguf_base(saved, out) if adapter else (None, f"./{out.name}")
    text = modelfile(source, tokenizer, context, adapter=f"./{out.name}" if adapter else None)
    path = _write_beside(out, "Modelfile", text, "Modelfile")
    command = ["llama-cli" if template else "llama-completion", "-m", str(base or out)]
    if adapter:
        command += ["--lora", str(out)]
        if template:
            command += ["--jinja", "--chat-template-file", str(_write_beside(out, "jinja", template))]
    if "temperature" in tokenizer.sampling:  # llama-cli ignores the one in the file
        command += ["--temp", f"{tokenizer.sampling['temperature']:g}"]
    name = re.sub(r"[^a-z0-9]+", "-", out.stem.lower()).strip("-") or "model"
    lines = (
        *(_base_export(saved, "gguf", base) if base else ()),
        f"With llama.cpp: {shlex.join(command if template else [*command, '-p', '...'])}",
        f"With Ollama:    ollama create {name} -f {shlex.quote(str(path))} && ollama run {name}",
    )
    return Usage(lines, path, base)


def hf_usage(saved: ModelFiles, out: Path, *, adapter: bool) -> Usage:
    if not adapter or (saved.metadata["commit"] and not saved.config.ggml_types):
        return Usage((f"Open it with: {hf.opening(saved.config, str(out), adapter=adapter)}",))
    base = hf.local_base(saved)
    if base is None or not (base / CONFIG).is_file():
        base = out.with_name(f"{out.name}-base")
    opening = hf.opening(saved.config, str(out), adapter=True, base=str(base))
    return Usage((*_base_export(saved, "hf", base), f"Open it with: {opening}"), base=base)
