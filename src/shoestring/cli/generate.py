"""`generate`."""

import itertools
from typing import Annotated, Any

from cyclopts import Parameter

from shoestring.cli.arguments import CheckpointChoice, ModelPath, Seed, Temperature, TopK, TopP, Window
from shoestring.cli.flags import takes_settings


@takes_settings(["memory", "threads"])
def generate(
    model: ModelPath,
    /,
    *,
    prompt: Annotated[str, Parameter(help="The text to continue.", allow_leading_hyphen=True)] = "",
    max_tokens: Annotated[int | None, Parameter(help="Default: 200.")] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    seq: Window = None,
    checkpoint: CheckpointChoice = None,
    **settings: Any,
) -> None:
    """Print the prompt and the model's continuation of it."""
    from shoestring.inference.model import load

    with load(model, checkpoint=checkpoint, seq=seq, **settings) as loaded:
        texts = loaded.stream(
            prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        )
        for text in itertools.chain([prompt], texts, ["\n"]):
            print(text, end="", flush=True)
