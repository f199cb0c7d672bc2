"""`predict`."""

import contextlib
import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import CheckpointChoice, Files, ModelPath, Window
from shoestring.cli.flags import takes_settings
from shoestring.display.console import say
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.settings.units import counted
from shoestring.system.files import PARTIAL

if TYPE_CHECKING:
    from shoestring.inference.predict import Prediction


def _is_formula(cell: str) -> bool:
    """Whether a spreadsheet might run it. A plain number is safe, whatever its sign."""
    is_number = cell[1:].replace(".", "", 1).isdecimal() and cell[0] in "+-"
    return not is_number and (
        cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20"))
    )


def _write_csv(file: IO[str], predictions: Iterable["Prediction"]) -> None:
    # Quoted throughout, so that a spreadsheet that splits at semicolons finds no cell inside a text.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    guarded = 0
    writer.writerow(["text", "label", "confidence"])
    for each in predictions:
        cells = (each.text, each.label)
        guarded += sum(map(_is_formula, cells))
        writer.writerow([*(("'" if _is_formula(cell) else "") + cell for cell in cells), round(each.confidence, 4)])
    if guarded:
        say(f"Put an apostrophe before {counted(guarded, 'cell')} that a spreadsheet would run. --jsonl adds none.")


@contextlib.contextmanager
def _output(out: str | None, encoding: str) -> Iterator[IO[str]]:
    if out is None:
        with contextlib.suppress(AttributeError):
            sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        yield sys.stdout
        return
    if os.path.lexists(path := Path(out).expanduser()):
        raise InputError(f"{out} already exists. It was left as it is.\nRemove it, or choose another --out.")
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("w", encoding=encoding, newline="")
    except OSError as error:
        raise InputError(f"cannot write to {path.parent}: {error.strerror}.\nChoose another --out.") from None
    try:
        with file:
            yield file
        partial.replace(path)
        say(f"Wrote {out}.")
    finally:
        partial.unlink(missing_ok=True)


@takes_settings(["columns", "skip_bad", "memory", "threads"])
def predict(
    model: ModelPath,
    /,
    *data: Files,
    out: Annotated[str | None, Parameter(help="A new .csv or .jsonl file. Default: print.")] = None,
    jsonl: Annotated[bool, Parameter(help="One JSON object a line, in place of CSV.")] = False,
    checkpoint: CheckpointChoice = None,
    seq: Window = None,
    **settings: object,
) -> None:
    """Label each record of a table, or each line of a text file, with a classifier."""
    given = Settings.parse(settings | {"seq": seq})
    jsonl = jsonl or (out or "").lower().endswith(".jsonl")
    if (out or "").lower().endswith((".xlsx", ".parquet", ".tsv", ".json")):
        raise InputError(f"predict writes CSV or JSONL, and {out} would be neither.\nEnd its name in .csv or .jsonl.")
    from shoestring.inference.model import LanguageModel

    with Display() as display:
        loaded = LanguageModel(model, checkpoint, given, display.progress)
        predictions = loaded.predict_files(*data, columns=given.columns, skip_bad=given.skip_bad)
    with loaded, _output(out, "utf-8" if jsonl else "utf-8-sig") as file:  # Excel knows UTF-8 only by that mark
        if jsonl:
            file.writelines(json.dumps(asdict(each), ensure_ascii=False) + "\n" for each in predictions)
        else:
            _write_csv(file, predictions)
