"""`export`: choosing what to write, and publishing it whole or not at all."""

import contextlib
import logging
import math
import os
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from shoestring.errors import DiskError, InputError
from shoestring.export.check import Kind, check_export
from shoestring.export.fidelity import Fidelity
from shoestring.export.gguf import adapter as gguf_adapter
from shoestring.export.gguf import quants
from shoestring.export.gguf.model import write_gguf
from shoestring.export.gguf.obstacles import gguf_obstacle
from shoestring.export.hf import model as hf
from shoestring.export.hf.card import model_card
from shoestring.export.sentencepiece import add_sentencepiece
from shoestring.export.usage import gguf_usage, hf_usage
from shoestring.growth.ranks import work_bytes
from shoestring.models.build import build_model
from shoestring.models.peft.adapter import has_adapter
from shoestring.models.saved import ModelFiles, open_saved
from shoestring.planning.budget import Budget, baseline_rss_bytes
from shoestring.planning.execution import computing
from shoestring.settings.declaration import Checked
from shoestring.settings.schema import Settings, StrPath
from shoestring.settings.units import format_count
from shoestring.settings.values import Text
from shoestring.system.files import publish, remedy, write_text
from shoestring.system.temporary import temporary_folder

_WORK_BYTES = 48_000_000  # a tile, and the copies of a block that quantizing makes
_READING_BYTES = 12_000_000  # the copies of a block that reading it back makes
log = logging.getLogger(__name__)


class Request(Checked):
    format: Literal["hf", "gguf"]
    out: Text
    quant: Annotated[str, AfterValidator(str.lower)] | None = None
    adapter: bool = False
    check: bool = True

    @property
    def kind(self) -> Kind:
        return "adapter" if self.adapter else self.format


@dataclass(frozen=True)
class Exported:
    path: Path
    quant: str
    modelfile: Path | None  # beside a GGUF file that Ollama can import
    chats: bool  # whether it has a chat template
    base: Path | None = None  # the GGUF file, or the local folder, that an adapter goes with
    fidelity: Fidelity | None = None  # of a run in a lossy type
    loader: str | None = None  # the class that opens a Hugging Face folder
    usage: tuple[str, ...] = ()  # how to run it, a line for each step

    @property
    def survival(self) -> Fidelity | None:
        """Another name for `fidelity`."""
        return self.fidelity


def _require_free(out: Path) -> None:
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists. It was left as it is.\nRemove it, or choose another --out.")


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
    _require_free(out)


def _whole_bytes(saved: ModelFiles, request: Request) -> int:
    """Of what is held whole rather than a block of rows at a time."""
    largest = max(4 * math.prod(sides) for sides in saved.config.shape.block_matrices)
    whole = (
        largest // 4 * saved.config.ternary if request.format == "hf" else 2 * largest * saved.config.stores_transposed
    )
    if saved.config.uses_transformers and request.format == "hf":  # some matrices are reordered whole
        whole += 4 * largest
    return whole + work_bytes(build_model(saved.config), factorizes=False) // 4


def _require_memory(saved: ModelFiles, request: Request, memory: int | None) -> None:
    token_bytes = 300 if saved.config.ggml_types else 900  # a GGUF base's vocabulary is copied, and not parsed
    vocabulary = token_bytes * saved.config.shape.vocab if request.format == "gguf" else 0
    needed = baseline_rss_bytes(saved.config.shape.width) + _WORK_BYTES + _whole_bytes(saved, request) + vocabulary
    if needed > (budget := Budget.of(memory)).limit:
        raise budget.refusal(needed, "export on another machine")


@contextlib.contextmanager
def _publishing(out: Path) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(temporary_folder(out.parent)) / out.name
        except OSError as error:
            raise InputError(f"cannot write to {out.parent}: {error.strerror}.\nChoose another --out.") from None
        try:
            yield partial
            _require_free(out)
            with contextlib.suppress(FileNotFoundError):
                out.rmdir()
            publish(partial, out)
        except OSError as error:
            raise DiskError(
                f"writing {out} failed: {error.strerror or error}.\n{remedy(error)}, and export again."
            ) from error


def _require_in_llama_cpp(saved: ModelFiles) -> None:
    obstacle = gguf_obstacle(saved.config, saved.tokenizer)
    if obstacle and (saved.config.is_encoder or not saved.config.generates):
        raise InputError(f"GGUF is written only for some models, and {saved.name} has {obstacle}.\nUse --format hf.")
    if obstacle:
        raise InputError(
            f"Shoestring writes no GGUF for a model with {obstacle}. llama.cpp's own converter may:\n"
            f"  shoestring export {shlex.quote(saved.name)} --format hf --out exported\n"
            "  python llama.cpp/convert_hf_to_gguf.py exported --outfile model.gguf"
        )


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
    if request.format == "gguf":
        _require_in_llama_cpp(saved)
    if request.adapter and not config.lora and has_adapter(saved.files):
        raise InputError(f"{saved.name} is more than a LoRA on the blocks.\nLeave out --adapter to merge it.")
    if request.adapter and not config.lora:
        raise InputError(f"{saved.name} was not trained with --lora, so it has no adapter.\nLeave out --adapter.")
    if request.adapter and (config.labels or config.head == "embedding"):
        raise InputError("an adapter would lack this model's head.\nLeave out --adapter to merge it.")


def _first_quant(saved: ModelFiles, request: Request) -> str:
    if request.kind == "gguf":
        return quants.choose_quant(saved.config, request.quant)
    if request.format == "hf" and saved.config.ternary and not hf.can_pack(saved.config):
        log.warning("Four rows are packed together, and this model's do not divide by four: its weights stay f32.")
        return "f32"
    return request.quant or "f32"


def _write(path: Path, saved: ModelFiles, request: Request, quant: str) -> None:
    if request.format == "gguf":
        (gguf_adapter.write_adapter if request.adapter else write_gguf)(path, saved, quant, path.stem)
        return
    path.mkdir()
    (hf.write_adapter if request.adapter else hf.write_model)(path, saved, quant)
    if not request.adapter:
        add_sentencepiece(path, saved)
    parameters = format_count(build_model(saved.config.standard).parameters)
    write_text(path / "README.md", model_card(saved, parameters, adapter=request.adapter))


def _write_checked(path: Path, saved: ModelFiles, request: Request, settings: Settings) -> tuple[str, Fidelity | None]:
    """Return the type that was written. Unless the user chose it, it is one that keeps the run's answers."""
    quant = _first_quant(saved, request)
    _write(path, saved, request, quant)
    if quant == "f32" or saved.step is None or not request.check:
        return quant, None
    log.info("Comparing the export with the run. To skip this: --no-check")
    try:
        found = check_export(saved, request.kind, quant, path, settings, _READING_BYTES + _whole_bytes(saved, request))
    except InputError as error:
        log.warning("The export was not compared with the run: %s", str(error).splitlines()[0])
        found = {}
    better = next((each for each in found if each != quant), None)
    if request.quant:
        return quant, replace(found[quant], better_quant=better) if found else None
    if not better and quant in quants.LOSSY and not (found and found[quant].is_enough):
        better = "f16"  # nothing shows that fewer bits will do
    if better:
        log.info("Writing %s, as %s %s.", better, quant, f"keeps only {found[quant]}" if found else "may lose answers")
        path.unlink()
        _write(path, saved, request, better)
    return better or quant, found.get(better or quant)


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
    check: bool = True,
) -> Exported:
    """Write a model for transformers (`format="hf"`) or for llama.cpp and Ollama (`"gguf"`).

    With `check`, a run that is written in a lossy type is compared with its exact weights; see `Exported.fidelity`.
    """
    request = Request.parse({"format": format, "out": out, "quant": quant, "adapter": adapter, "check": check})
    settings = Settings.parse({"memory": memory, "threads": threads})
    path = Path(request.out).expanduser()
    path = path if path.name not in ("", "..") else path.resolve()
    _check(request, path)
    chosen = None if checkpoint is None else str(checkpoint)
    with computing(settings.threads), open_saved(os.fspath(model), chosen) as saved:
        _require_memory(saved, request, settings.memory)
        _require_runnable(saved, request)
        with _publishing(path) as partial:
            written, fidelity = _write_checked(partial, saved, request, settings)
        if request.format == "hf":
            usage = hf_usage(saved, path, adapter=request.adapter)
        else:
            usage = gguf_usage(saved, path, written, adapter=request.adapter)
        loader = hf.loader(saved.config, adapter=request.adapter) if request.format == "hf" else None
        if loader and request.adapter and saved.config.ggml_types:  # AutoPeftModel cannot open a GGUF base
            loader = "peft.PeftModel"
        chats = bool(saved.tokenizer.config.get("chat_template"))
        return Exported(path, written, usage.modelfile, chats, usage.base, fidelity, loader, usage.lines)
