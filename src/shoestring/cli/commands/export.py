"""`export`."""

import logging
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from shoestring.cli.arguments import CheckpointChoice, ModelPath
from shoestring.cli.flags import takes_settings
from shoestring.display.console import say, show
from shoestring.settings.units import format_size

if TYPE_CHECKING:
    from shoestring.export.fidelity import Fidelity

_QUANTS = (
    "gguf: f16 (default), f32, q8_0 (default for a quantized base), q6_k, q5_k_m, q4_k_m, q4_0; "
    "for ternary models tq2_0 (default), tq1_0. hf: f32 (default), f16, bf16."
)
log = logging.getLogger(__name__)


def _report(fidelity: "Fidelity", quant: str) -> None:
    if fidelity.is_enough:
        say(f"It keeps {fidelity}.")
        return
    message = f"{quant} keeps only {fidelity} ({fidelity.share:.0%})."
    if fidelity.change:
        own, changed = (" ".join(text.split()) for text in fidelity.change)
        message += f"\n  The run:    {own}\n  The export: {changed}…"
    if fidelity.better_quant:
        message += f"\nThe smallest type that keeps them is: --quant {fidelity.better_quant}"
    log.warning("%s", message)


@takes_settings(["memory", "threads"])
def export(
    model: ModelPath,
    /,
    *,
    format: Annotated[str, Parameter(help="hf for transformers and mlx-lm; gguf for llama.cpp and Ollama.")],
    out: Annotated[str, Parameter(help="A new folder for hf, or a new file for gguf.")],
    quant: Annotated[str | None, Parameter(help=_QUANTS)] = None,
    adapter: Annotated[bool, Parameter(help="Write a LoRA run's adapter alone, rather than merged.")] = False,
    check: Annotated[bool, Parameter(negative="--no-check", help="Compare a run's answers with the export's.")] = True,
    checkpoint: CheckpointChoice = None,
    **settings: Any,
) -> None:
    """Write a model for other tools."""
    from shoestring.export.entry import export_model

    done = export_model(
        model, format=format, out=out, quant=quant, adapter=adapter, checkpoint=checkpoint, check=check, **settings
    )
    size = sum(file.stat().st_size for file in (done.path.iterdir() if done.path.is_dir() else [done.path]))
    show(f"Wrote {done.path} ({done.quant}, {format_size(size)}).")
    if done.fidelity:
        _report(done.fidelity, done.quant)
    for line in done.usage:
        say(line)
