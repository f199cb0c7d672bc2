"""`generate`."""

import itertools
from typing import Annotated, Any

from cyclopts import Parameter

from shoestring.cli.flags import CheckpointChoice, ModelPath, takes_settings


@takes_settings(["memory", "threads"])
def generate(
    model: ModelPath,
    /,
    *,
    prompt: Annotated[str, Parameter(help="The text to continue.", allow_leading_hyphen=True)] = "",
    max_tokens: Annotated[int | None, Parameter(help="Default: 200.")] = None,
    temperature: Annotated[float | None, Parameter(help="0 is greedy. Default: 0.8.")] = None,
    top_k: Annotated[int | None, Parameter(help="Choose among this many tokens. Default: 0, all.")] = None,
    top_p: Annotated[float | None, Parameter(help="Choose within this much probability. Default: 0.95.")] = None,
    seed: Annotated[int | None, Parameter(help="Makes the text repeatable.")] = None,
    checkpoint: CheckpointChoice = None,
    **settings: Any,
) -> None:
    """Print the prompt and the model's continuation of it."""
    from shoestring.inference.model import load

    with load(model, checkpoint=checkpoint, **settings) as loaded:
        texts = loaded.stream(
            prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        )
        for text in itertools.chain([prompt], texts, ["\n"]):
            print(text, end="", flush=True)
