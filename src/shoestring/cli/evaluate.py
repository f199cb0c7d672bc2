"""`eval`."""

import json
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import Attended, CheckpointChoice, Files, Json, ModelPath, Window
from shoestring.cli.flags import takes_settings
from shoestring.display.console import print_table
from shoestring.display.progress import Display
from shoestring.settings.schema import Settings


@takes_settings(["columns", "system", "skip_bad", "memory", "scratch", "threads"])
def evaluate(
    model: ModelPath,
    /,
    *data: Files,
    checkpoint: CheckpointChoice = None,
    eval_tokens: Annotated[str | None, Parameter(help="Score about this many tokens. Default: all.")] = None,
    seq: Window = None,
    window: Attended = None,
    as_json: Json = False,
    **settings: object,
) -> None:
    """Measure loss, perplexity and bits per byte on text or on the answers in conversations, or accuracy on labels."""
    given = Settings.parse(settings | {"seq": seq})
    from shoestring.inference.model import LanguageModel

    with Display() as display, LanguageModel(model, checkpoint, given, display.progress, window) as loaded:
        result = loaded.evaluate(
            *data, eval_tokens=eval_tokens, columns=given.columns, system=given.system, skip_bad=given.skip_bad
        )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    if result.accuracy is not None:
        print_table({"Accuracy": f"{result.accuracy:.2%}", "Loss": f"{result.loss:.4f}", "Texts": f"{result.tokens:,}"})
        return
    print_table(
        {
            "Loss": f"{result.loss:.4f}",
            "Perplexity": f"{result.perplexity:,.2f}",
            "Bits per byte": f"{result.bpb:.4f}",
            "Tokens": f"{result.tokens:,}",
        }
    )
