"""`export`."""

import logging
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from shoestring.cli.arguments import CheckpointChoice, ModelPath
from shoestring.cli.flags import takes_settings
from shoestring.display.console import say, show
from shoestring.settings.units import format_size

if TYPE_CHECKING:
    from shoestring.export.entry import Exported
    from shoestring.export.merge_fidelity import MergeFidelity

_QUANTS = (
    "gguf: f16 (default), f32, q8_0 (default for a quantized base), q6_k, q5_k_m, q4_k_m, q4_0; "
    "for ternary models tq2_0 (default), tq1_0. hf: f32 (default), f16, bf16."
)
_ENOUGH_SURVIVED = 0.9
log = logging.getLogger(__name__)


def _report_fidelity(fidelity: "MergeFidelity") -> None:
    losses = (
        f"{fidelity.base:.3f} before tuning, {fidelity.tuned:.3f} with the adapter, {fidelity.merged:.3f} in this file"
    )
    if fidelity.share is None:
        say(f"The loss on the run's examples is {losses}.")
        return
    say(
        f"{max(fidelity.share, 0):.0%} of the tuning survived the rounding. The loss on the run's examples is {losses}."
    )
    if fidelity.share < _ENOUGH_SURVIVED:
        log.warning("To keep all of it, export with --adapter, or merge with a --quant of more bits.")


def _say_how_to_run(done: "Exported", modelfile: Path) -> None:
    files = f"-m {shlex.quote(str(done.base or done.path))}"
    if done.base:
        files += f" --lora {shlex.quote(str(done.path))}"
        if not done.base.exists():
            say(f"It needs its base as GGUF: shoestring export BASE --format gguf --out {shlex.quote(str(done.base))}")
    say(f"With llama.cpp: llama-cli {files}" if done.chats else f'With llama.cpp: llama-completion {files} -p "..."')
    name = re.sub(r"[^a-z0-9]+", "-", done.path.stem.lower()).strip("-") or "model"
    say(f"With Ollama:    ollama create {name} -f {shlex.quote(str(modelfile))} && ollama run {name}")


@takes_settings(["memory", "threads"])
def export(
    model: ModelPath,
    /,
    *,
    format: Annotated[str, Parameter(help="hf for transformers and mlx-lm; gguf for llama.cpp and Ollama.")],
    out: Annotated[str, Parameter(help="A new folder for hf, or a new file for gguf.")],
    quant: Annotated[str | None, Parameter(help=_QUANTS)] = None,
    adapter: Annotated[bool, Parameter(help="Write a LoRA run's adapter alone, rather than merged.")] = False,
    checkpoint: CheckpointChoice = None,
    **settings: Any,
) -> None:
    """Write a model for other tools."""
    from shoestring.export.entry import export_model

    done = export_model(model, format=format, out=out, quant=quant, adapter=adapter, checkpoint=checkpoint, **settings)
    size = sum(file.stat().st_size for file in (done.path.iterdir() if done.path.is_dir() else [done.path]))
    show(f"Wrote {done.path} ({done.quant}, {format_size(size)}).")
    if done.modelfile is None:
        say(f"Open it with: {done.loader}.from_pretrained({str(done.path)!r})")
        return
    if done.merge_fidelity:
        _report_fidelity(done.merge_fidelity)
    _say_how_to_run(done, done.modelfile)
