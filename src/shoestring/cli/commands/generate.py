"""`generate`."""

import itertools
from typing import Annotated, Any

from cyclopts import Parameter

from shoestring.cli.arguments import (
    Attended,
    CheckpointChoice,
    ModelPath,
    Seed,
    Stop,
    Temperature,
    TopK,
    TopP,
    Window,
    refuse_seq_with_window,
)
from shoestring.cli.flags import takes_settings
from shoestring.display.console import show
from shoestring.errors import InputError
from shoestring.settings.schema import Settings


@takes_settings(["base_bits", "memory", "scratch", "threads"])
def generate(
    model: ModelPath,
    /,
    *,
    prompt: Annotated[str, Parameter(help="The text to continue.", allow_leading_hyphen=True)] = "",
    prompt_file: Annotated[
        str | None, Parameter(help="Read that text from a file, and print only what follows.")
    ] = None,
    max_tokens: Annotated[int | None, Parameter(help="Default: 200.")] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    seq: Window = None,
    window: Attended = None,
    checkpoint: CheckpointChoice = None,
    **settings: Any,
) -> None:
    """Print the prompt and the model's continuation of it."""
    from shoestring.data.readers.encoding import read_text
    from shoestring.inference.model import WORTH_PACKING, LanguageModel

    refuse_seq_with_window(seq, window)
    if prompt and prompt_file:
        raise InputError("--prompt and --prompt-file each give the text.\nGive only one.")
    text = read_text(prompt_file) if prompt_file else prompt
    given = Settings.parse(settings | {"seq": seq})
    with LanguageModel(model, checkpoint, given, lambda *_: None, window, packs_from=WORTH_PACKING) as loaded:
        texts = loaded.stream(
            text, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop
        )
        for part in itertools.chain([prompt], texts, ["\n"]):
            show(part, end="")
