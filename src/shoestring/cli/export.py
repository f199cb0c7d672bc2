"""`export`."""

import re
import shlex
from typing import Annotated, Any

from cyclopts import Parameter

from shoestring.cli.arguments import CheckpointChoice, ModelPath
from shoestring.cli.flags import takes_settings
from shoestring.display.console import say
from shoestring.settings.units import format_size

_QUANTS = "gguf: f16 (default), f32, q8_0; for ternary models tq2_0 (default), tq1_0. hf: f32 (default), f16, bf16."


@takes_settings(["memory", "threads"])
def export(
    model: ModelPath,
    /,
    *,
    format: Annotated[str, Parameter(help="hf for transformers and mlx-lm; gguf for llama.cpp and Ollama.")],
    out: Annotated[str, Parameter(help="A new folder for hf, or a new file for gguf.")],
    quant: Annotated[str | None, Parameter(help=_QUANTS)] = None,
    adapter: Annotated[bool, Parameter(help="Write a LoRA run as a PEFT adapter, rather than merged.")] = False,
    checkpoint: CheckpointChoice = None,
    **settings: Any,
) -> None:
    """Write a model for other tools."""
    from shoestring.export.entry import export_model

    done = export_model(model, format=format, out=out, quant=quant, adapter=adapter, checkpoint=checkpoint, **settings)
    size = sum(file.stat().st_size for file in (done.path.iterdir() if done.path.is_dir() else [done.path]))
    print(f"Wrote {done.path} ({done.quant}, {format_size(size)}).")
    if done.modelfile is None:
        loader = "peft.AutoPeftModelForCausalLM" if adapter else "transformers.AutoModelForCausalLM"
        say(f"Open it with: {loader}.from_pretrained({str(done.path)!r})")
        return
    path, name = shlex.quote(str(done.path)), re.sub(r"[^a-z0-9]+", "-", done.path.stem.lower()).strip("-") or "model"
    say(
        f"With llama.cpp: llama-cli -m {path}" if done.chats else f'With llama.cpp: llama-completion -m {path} -p "..."'
    )
    say(f"With Ollama:    ollama create {name} -f {shlex.quote(str(done.modelfile))} && ollama run {name}")
