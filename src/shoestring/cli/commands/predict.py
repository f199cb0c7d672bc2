"""`predict`."""

import itertools
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from shoestring.cli.arguments import AnswerTokens, CheckpointChoice, Files, ModelPath, Seed, Stop, Window
from shoestring.cli.flags import takes_settings
from shoestring.cli.tables import output_kind, write_rows
from shoestring.display.console import say
from shoestring.display.progress import Display
from shoestring.settings.schema import Settings


@takes_settings(["columns", "system", "skip_bad", "base_bits", "memory", "threads"])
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
    **settings: object,
) -> None:
    """Answer each record of a table, or each line of a text file. A classifier labels them."""
    given = Settings.parse(settings | {"seq": seq, "data": data or None})
    kind = output_kind(out, jsonl=jsonl)
    from shoestring.inference.model import LanguageModel
    from shoestring.inference.predict.journal import journal_path
    from shoestring.tasks.evaluation import Prediction

    path = Path(out).expanduser() if out else None
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
    options |= {"columns": given.columns, "system": given.system, "skip_bad": given.skip_bad}
    with Display() as display, LanguageModel(model, checkpoint, given, display.progress, packs_from=0) as loaded:
        results: list[Any] = list(loaded.predict_files(*data, _out=path, **options))
    if not results or isinstance(results[0], Prediction):
        digits = 17 if kind == "jsonl" else 4
        rows = (asdict(each) | {"confidence": round(each.confidence, digits)} for each in results)
        write_rows(out, kind, ["text", "label", "confidence"], rows)
        return
    columns = list(dict.fromkeys(key for each in results for key in each.row))
    names = itertools.chain(["prediction"], (f"prediction_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name not in columns)
    if name != "prediction":
        say(f"The data has a column named prediction, so the answers are in {name}.")
    write_rows(out, kind, [*columns, name], (each.row | {name: each.text} for each in results))
    if path:
        journal_path(path).unlink()
