"""`export`: choosing what to write, and publishing it whole or not at all."""

import contextlib
import itertools
import math
import os
import shlex
import shutil
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from shoestring.errors import DiskError, InputError
from shoestring.export.gguf import adapter as gguf_adapter
from shoestring.export.gguf import quants
from shoestring.export.gguf.layout import placed_tensors
from shoestring.export.gguf.metadata import NotInLlamaCpp, metadata_of
from shoestring.export.gguf.model import write_gguf
from shoestring.export.gguf.ollama import modelfile
from shoestring.export.hf import model as hf
from shoestring.export.hf.card import model_card
from shoestring.export.merge_fidelity import MergeFidelity, measure_merge_fidelity
from shoestring.growth.ranks import work_bytes
from shoestring.models.build import build_model
from shoestring.models.gguf import ollama
from shoestring.models.saved import ModelFiles, open_saved
from shoestring.planning.budget import Budget, baseline_rss_bytes
from shoestring.planning.execution import computing
from shoestring.settings.declaration import Checked
from shoestring.settings.schema import Settings, StrPath
from shoestring.settings.units import format_count
from shoestring.settings.values import Text
from shoestring.system.files import PARTIAL, publish, write_text

_WORK_BYTES = 48_000_000  # a tile, and the copies of a block that quantizing makes


class Request(Checked):
    format: Literal["hf", "gguf"]
    out: Text
    quant: Annotated[str, AfterValidator(str.lower)] | None = None
    adapter: bool = False


@dataclass(frozen=True)
class Exported:
    path: Path
    quant: str
    modelfile: Path | None  # beside a GGUF file
    chats: bool  # whether it has a chat template
    base: Path | None = None  # the GGUF file that a GGUF adapter goes with
    merge_fidelity: MergeFidelity | None = None  # of a LoRA run's tuning, in a merged and rounded GGUF file
    loader: str | None = None  # the class that opens a Hugging Face folder

    @property
    def survival(self) -> MergeFidelity | None:
        """Another name for `merge_fidelity`."""
        return self.merge_fidelity


def _check(request: Request, out: Path) -> None:
    known: Collection[str] = hf.TYPES
    flags = f"--format {request.format}"
    if request.format == "gguf":
        known = gguf_adapter.ADAPTER_QUANTS if request.adapter else quants.QUANTS
        flags += " --adapter" if request.adapter else ""
    if request.quant and request.quant not in known:
        raise InputError(f"--quant cannot be {request.quant!r} with {flags}.\nGive {', '.join(known)}.")
    if request.format == "gguf" and out.is_dir():
        raise InputError(f"{out} is a folder, and a GGUF model is one file.\nGive --out {out / 'model.gguf'}.")
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists. It was left as it is.\nRemove it, or choose another --out.")


def _require_memory(saved: ModelFiles, request: Request, memory: int | None) -> None:
    largest = max(4 * math.prod(sides) for sides in saved.config.shape.block_matrices)
    whole = (
        largest // 4 * saved.config.ternary if request.format == "hf" else 2 * largest * saved.config.stores_transposed
    )
    whole += 4 * largest if saved.config.uses_transformers else 0  # some matrices are reordered whole
    whole += work_bytes(build_model(saved.config), factorizes=False) // 4
    vocabulary = 900 * saved.config.shape.vocab * (request.format == "gguf")
    needed = baseline_rss_bytes(saved.config.shape.width) + _WORK_BYTES + whole + vocabulary
    if needed > (budget := Budget.of(memory)).limit:
        raise budget.refusal(needed, "export on another machine")


@contextlib.contextmanager
def _publishing(out: Path) -> Iterator[Path]:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        (folder := out.with_name(f".{uuid.uuid4().hex[:8]}{PARTIAL}")).mkdir()
    except OSError as error:
        raise InputError(f"cannot write to {out.parent}: {error.strerror}.\nChoose another --out.") from None
    try:
        yield folder / out.name
        with contextlib.suppress(FileNotFoundError):
            out.rmdir()
        publish(folder / out.name, out)
    except OSError as error:
        raise DiskError(
            f"writing {out} failed: {error.strerror or error}.\nFree some space, and export again."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_modelfile(out: Path, text: str) -> Path:
    """Never over another one."""
    names = itertools.chain(
        ["Modelfile", f"{out.stem}.Modelfile"], (f"{out.stem}.{n}.Modelfile" for n in itertools.count(2))
    )
    path = next(p for p in map(out.with_name, names) if not p.exists() or p.read_bytes() == text.encode())
    write_text(path, text)
    return path


def _require_in_llama_cpp(saved: ModelFiles) -> None:
    try:
        metadata_of(saved.config)
        placed_tensors(saved.config, build_model(saved.config.standard).weights)
    except NotInLlamaCpp as option:
        raise InputError(
            f"Shoestring writes no GGUF for a model with {option}. llama.cpp's own converter may:\n"
            f"  shoestring export {shlex.quote(saved.name)} --format hf --out exported\n"
            "  python llama.cpp/convert_hf_to_gguf.py exported --outfile model.gguf"
        ) from None


def _require_runnable(saved: ModelFiles, request: Request) -> None:
    """By the program that the format is for."""
    config = saved.config
    own = "Use it through Shoestring."
    if config.hadamard:
        raise InputError(
            f"neither transformers nor llama.cpp has the Hadamard transform that {saved.name} needs.\n{own}"
        )
    if config.fully_ternary and request.format == "hf":
        raise InputError(
            f"transformers has one scale for a ternary matrix, and {saved.name} one for each group.\nUse --format gguf."
        )
    if request.format == "gguf" and (config.is_encoder or config.labels):
        raise InputError(
            f"GGUF is written only for decoders that write text, and {saved.name} is none.\nUse --format hf."
        )
    if request.format == "gguf" and config.uses_transformers:
        _require_in_llama_cpp(saved)
    if request.adapter and not config.lora:
        raise InputError(f"{saved.name} was not trained with --lora, so it has no adapter.\nLeave out --adapter.")
    if request.adapter and config.labels:
        raise InputError("a classifier's new head is no part of an adapter.\nLeave out --adapter to merge it.")


def _chats(saved: ModelFiles) -> bool:
    return bool(saved.tokenizer.config.get("chat_template"))


def _export_gguf(saved: ModelFiles, request: Request, out: Path) -> Exported:
    quant = quants.choose_quant(saved.config, request.quant)
    text = modelfile(f"./{out.name}", saved.tokenizer, saved.config.unwindowed_seq_len)
    with _publishing(out) as partial:
        write_gguf(partial, saved, quant, out.stem)
    return Exported(out, quant, _write_modelfile(out, text), _chats(saved))


def _export_gguf_adapter(saved: ModelFiles, request: Request, out: Path) -> Exported:
    quant = request.quant or "f32"
    name = str(saved.metadata["base"])
    if not saved.config.ggml_types:  # the user has yet to export or download it
        base = out.with_name(f"{out.stem}-base.gguf")
        source = f"./{base.name}"
    elif ollama.find(name):
        base = saved.files[0].absolute()
        source = name
    else:
        base = Path(name) if os.path.isfile(name) else saved.files[0].absolute()
        source = str(base)
    text = modelfile(source, saved.tokenizer, saved.config.unwindowed_seq_len, adapter=f"./{out.name}")
    with _publishing(out) as partial:
        gguf_adapter.write_adapter(partial, saved, quant, out.stem)
    return Exported(out, quant, _write_modelfile(out, text), _chats(saved), base)


def _export_hf(saved: ModelFiles, request: Request, out: Path) -> Exported:
    quant = request.quant or "f32"
    parameters = build_model(saved.config.standard).parameters
    with _publishing(out) as partial:
        partial.mkdir()
        (hf.write_adapter if request.adapter else hf.write_model)(partial, saved, quant)
        write_text(partial / "README.md", model_card(saved, format_count(parameters), adapter=request.adapter))
    return Exported(out, quant, None, _chats(saved), loader=hf.loader(saved.config, adapter=request.adapter))


def export_model(
    model: StrPath,
    *,
    format: str,
    out: StrPath,
    quant: str | None = None,
    adapter: bool = False,
    checkpoint: str | int | None = None,
    memory: str | int | None = None,
    threads: int | None = None,
) -> Exported:
    """Write a model for transformers (`format="hf"`) or for llama.cpp and Ollama (`"gguf"`)."""
    request = Request.parse({"format": format, "out": out, "quant": quant, "adapter": adapter})
    settings = Settings.parse({"memory": memory, "threads": threads})
    path = Path(request.out).expanduser()
    path = path if path.name not in ("", "..") else path.resolve()
    _check(request, path)
    chosen = None if checkpoint is None else str(checkpoint)
    with computing(settings.threads), open_saved(os.fspath(model), chosen) as saved:
        _require_memory(saved, request, settings.memory)
        _require_runnable(saved, request)
        if request.format == "hf":
            return _export_hf(saved, request, path)
        if request.adapter:
            return _export_gguf_adapter(saved, request, path)
        exported = _export_gguf(saved, request, path)
        if saved.config.lora and exported.quant in quants.LOSSY:
            return replace(exported, merge_fidelity=measure_merge_fidelity(saved, path, settings))
        return exported
