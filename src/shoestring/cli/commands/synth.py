"""`synth`."""

import shlex
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import AnswerTokens, Files
from shoestring.cli.flags import takes_settings
from shoestring.display.console import say
from shoestring.display.progress import Display
from shoestring.settings.units import counted
from shoestring.synth.dataset.entry import SETTINGS, synthesize


@takes_settings(SETTINGS)
def synth(
    *data: Files,
    writer: Annotated[str, Parameter(help="A chat model: any MODEL, or its name on the server.", metavar="MODEL")],
    out: Annotated[str, Parameter(help="A .jsonl file. If synth wrote it, only what is missing is added.")],
    writer_url: Annotated[
        str | None,
        Parameter(help="An OpenAI-compatible server to send the text to. Its key is in OPENAI_API_KEY.", metavar="URL"),
    ] = None,
    instruction: Annotated[str | None, Parameter(help="What to do with each input.", metavar="TEXT")] = None,
    examples: Annotated[str | None, Parameter(help="A table of a few inputs with answers.", metavar="FILE")] = None,
    labels: Annotated[str | None, Parameter(help="The labels to choose from, with commas.", metavar="LIST")] = None,
    schema: Annotated[str | None, Parameter(help="A JSON schema that each answer must fit.", metavar="FILE")] = None,
    max_tokens: AnswerTokens = None,
    **settings: object,
) -> None:
    """Have a model write training data: from documents, a table of facts, or inputs without answers."""
    with Display() as display:
        result = synthesize(
            *data,
            writer=writer,
            out=out,
            writer_url=writer_url,
            instruction=instruction,
            examples=examples,
            labels=labels,
            schema=schema,
            max_tokens=max_tokens,
            on_progress=display.progress,
            **settings,
        )
    say(f"{result.out} has {counted(result.rows, 'row')}, of which {result.added:,} are new. A model wrote them.")
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    say(f"Read and correct them, then: shoestring train {shlex.quote(out)} --model {model} --lora 16 --out runs/NAME")
