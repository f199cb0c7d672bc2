"""How to run an export: the files that go beside a GGUF file, and the commands to give next."""

import itertools
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from shoestring.data.hub import CONFIG
from shoestring.export.gguf.ollama import modelfile
from shoestring.export.hf import model as hf
from shoestring.models.peft.adapter import is_adapter
from shoestring.models.saved import ModelFiles
from shoestring.system.files import write_text

_USUAL_CONTEXT = 4096  # tokens in Ollama, unless the run trained on longer examples
_NOT_IN_OLLAMA = ("tq1_0", "tq2_0")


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


def _llama_cpp_command(saved: ModelFiles, out: Path, base: Path | None) -> list[str]:
    """With a `base`, `out` is an adapter. That holds no chat template, so the template gets a file too."""
    tokenizer = saved.tokenizer
    template = tokenizer.config.get("chat_template")
    command = ["llama-cli" if template else "llama-completion", "-m", str(base or out)]
    if base:
        command += ["--lora", str(out)]
        if template:
            command += ["--jinja", "--chat-template-file", str(_write_beside(out, "jinja", template))]
    if "temperature" in tokenizer.sampling:  # llama-cli ignores the one in the file
        command += ["--temp", f"{tokenizer.sampling['temperature']:g}"]
    return command if template else [*command, "-p", "..."]


def _export_for_ollama(saved: ModelFiles, out: Path, *options: str) -> str:
    other = out.with_name(f"{out.stem}-ollama.gguf")
    checkpoint = ["--checkpoint", str(saved.step)] if saved.step else []
    command = ["shoestring", "export", saved.name, *checkpoint, "--format", "gguf", *options, "--out", str(other)]
    return shlex.join(command)


def _adapter_usage(saved: ModelFiles, out: Path) -> Usage:
    # A run's own copy of a GGUF base is known to be unchanged.
    base = saved.files[0].absolute() if saved.config.ggml_types else out.with_name(f"{out.stem}-base.gguf")
    lines = (
        *_base_export(saved, "gguf", base),
        f"With llama.cpp: {shlex.join(_llama_cpp_command(saved, out, base))}",
        f"Ollama takes no adapter, so merge it for that: {_export_for_ollama(saved, out)}",
    )
    return Usage(lines, base=base)


def _ollama_name(out: Path) -> str:
    return re.sub(r"[^a-z0-9]+", "-", out.stem.lower()).strip("-") or "model"


def _embedding_usage(saved: ModelFiles, out: Path) -> Usage:
    path = _write_beside(out, "Modelfile", f"FROM ./{out.name}\n", "Modelfile")
    lines = [
        f"With llama.cpp: {shlex.join(['llama-server', '-m', str(out), '--embeddings'])}",
        f"With Ollama:    ollama create {_ollama_name(out)} -f {shlex.quote(str(path))}",
        "Then post your texts to /v1/embeddings.",
    ]
    pooling = saved.config.pooling
    for kind, prompt in (("query", pooling.query_prompt), ("passage", pooling.passage_prompt)):
        if prompt:
            lines.append(f"Put {prompt!r} before each {kind}, as the file does not hold that prompt.")
    return Usage(tuple(lines), path)


def _reranker_usage(out: Path) -> Usage:
    command = shlex.join(["llama-server", "-m", str(out), "--reranking"])
    return Usage((f"With llama.cpp: {command}", "Then post to /v1/rerank. Its scores are logits, without a sigmoid."))


def gguf_usage(saved: ModelFiles, out: Path, quant: str, *, adapter: bool) -> Usage:
    """Write the Modelfile, if Ollama can import the file."""
    if adapter:
        return _adapter_usage(saved, out)
    if saved.config.head == "embedding":
        return _embedding_usage(saved, out)
    if saved.config.head == "reranking":
        return _reranker_usage(out)
    with_llama_cpp = f"With llama.cpp: {shlex.join(_llama_cpp_command(saved, out, None))}"
    if quant in _NOT_IN_OLLAMA:
        other_type = _export_for_ollama(saved, out, "--quant", "q8_0")
        return Usage((with_llama_cpp, f"Ollama takes no {quant}, so for that: {other_type}"))
    trained_seq = saved.metadata["settings"].seq if "settings" in saved.metadata else 0
    context = min(saved.config.unwindowed_seq_len, max(_USUAL_CONTEXT, trained_seq or 0))
    path = _write_beside(out, "Modelfile", modelfile(f"./{out.name}", saved.tokenizer, context), "Modelfile")
    name = _ollama_name(out)
    with_ollama = f"With Ollama:    ollama create {name} -f {shlex.quote(str(path))} && ollama run {name}"
    return Usage((with_llama_cpp, with_ollama), path)


def hf_usage(saved: ModelFiles, out: Path, *, adapter: bool) -> Usage:
    if not adapter or (saved.metadata["commit"] and not saved.config.ggml_types):
        return Usage((f"Open it with: {hf.opening(saved.config, str(out), adapter=adapter)}",))
    base = hf.local_base(saved)
    if base is None or is_adapter(base) or not (base / CONFIG).is_file():
        base = out.with_name(f"{out.name}-base")
    opening = hf.opening(saved.config, str(out), adapter=True, base=str(base))
    return Usage((*_base_export(saved, "hf", base), f"Open it with: {opening}"), base=base)
