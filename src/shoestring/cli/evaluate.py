"""`eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.console import print_table
from shoestring.cli.display import Display
from shoestring.cli.flags import CheckpointChoice, Json, ModelPath, takes_settings
from shoestring.settings.schema import Settings


@takes_settings(["memory", "threads"])
def evaluate(
    model: ModelPath,
    /,
    *data: Annotated[str, Parameter(help="Text files, JSONL files and folders.")],
    checkpoint: CheckpointChoice = None,
    eval_tokens: Annotated[str | None, Parameter(help="Score about this many tokens. Default: all.")] = None,
    as_json: Json = False,
    **settings: object,
) -> None:
    """Measure a model's loss, perplexity and bits per byte on some text."""
    given = Settings.parse(settings)
    from shoestring.inference.model import LanguageModel

    with Display() as display, LanguageModel(Path(model), checkpoint, given, display.progress) as loaded:
        result = loaded.evaluate(*data, eval_tokens=eval_tokens)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print_table(
        {
            "Loss": f"{result.loss:.4f}",
            "Perplexity": f"{result.perplexity:,.2f}",
            "Bits per byte": f"{result.bpb:.4f}",
            "Tokens": f"{result.tokens:,}",
        }
    )
