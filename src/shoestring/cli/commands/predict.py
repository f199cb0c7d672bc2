"""`predict`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import AnswerTokens, CheckpointChoice, Files, ModelPath, Seed, Stop, Window
from shoestring.cli.flags import takes_settings
from shoestring.display.console import show
from shoestring.display.progress import Display
from shoestring.settings.schema import Settings

Passages = Annotated[
    list[Path] | None,
    Parameter(help="For an embedding model or a reranker: a file or folder to search. May be repeated.", negative=()),
]
PassageColumn = Annotated[str | None, Parameter(help="The column of --passages. Default: recognised by its name.")]


class _Stdout:
    """Rows are printed once all are done, and the progress bar gives way to them."""

    def __init__(self, display: contextlib.ExitStack) -> None:
        self._display = display
        with contextlib.suppress(AttributeError):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]

    def write(self, text: str) -> None:
        self._display.close()
        show(text, end="")


@takes_settings(["columns", "system", "skip_bad", "overlong", "base_bits", "memory", "threads"])
def predict(
    model: ModelPath,
    /,
    *data: Files,
    out: Annotated[str | None, Parameter(help="A new .csv, .jsonl or .xlsx file. Default: print.")] = None,
    jsonl: Annotated[bool, Parameter(help="One JSON object a line, in place of CSV.")] = False,
    checkpoint: CheckpointChoice = None,
    seq: Window = None,
    max_tokens: AnswerTokens = None,
    temperature: Annotated[float | None, Parameter(help="Default: 0, which is greedy.")] = None,
    seed: Seed = None,
    stop: Stop = None,
    passages: Passages = None,
    passage_column: PassageColumn = None,
    top: Annotated[int | None, Parameter(help="How many of --passages to give for each query. Default: 5.")] = None,
    prompt_name: Annotated[
        str | None, Parameter(help="query or passage: the prompt before each text that is embedded.")
    ] = None,
    **settings: object,
) -> None:
    """Answer each row of a table, or each line of a text file; or label, tag, embed or search for it."""
    given = Settings.parse(settings | {"seq": seq})
    from shoestring.inference.model import LanguageModel

    options = given.model_dump(include={"columns", "system", "skip_bad", "overlong"})
    options |= {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
    options |= {"passages": passages, "passage_column": passage_column, "top": top, "prompt_name": prompt_name}
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        with LanguageModel(model, checkpoint, given, display.progress, packs_from=0) as loaded:
            loaded.write_predictions(*data, out=out or _Stdout(stack), jsonl=jsonl, **options)
