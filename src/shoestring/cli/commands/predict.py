"""`predict`."""

import itertools
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import xxhash
from cyclopts import Parameter

from shoestring.cli.arguments import AnswerTokens, CheckpointChoice, Files, ModelPath, Seed, Window
from shoestring.cli.flags import takes_settings
from shoestring.cli.tables import Kind, output_kind, write_rows
from shoestring.display.console import say
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.settings.schema import Settings, flag
from shoestring.settings.units import counted

if TYPE_CHECKING:
    from shoestring.inference.sampling import Sampling
    from shoestring.models.saved import ModelFiles


def _label(model: str, checkpoint: str | None, settings: Settings, out: str | None, kind: Kind) -> None:
    from shoestring.inference.model import LanguageModel

    with Display() as display:
        loaded = LanguageModel(model, checkpoint, settings, display.progress)
        predictions = loaded.predict_files(*settings.data or (), columns=settings.columns, skip_bad=settings.skip_bad)
    with loaded:
        digits = 17 if kind == "jsonl" else 4
        rows = (asdict(each) | {"confidence": round(each.confidence, digits)} for each in predictions)
        write_rows(out, kind, ["text", "label", "confidence"], rows)


def _job(saved: "ModelFiles", prompts: list[list[int]], settings: Settings, sampling: "Sampling") -> str:
    """A name for all that decides the answers."""
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in saved.files]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([files, prompts, settings.base_bits, settings.seq, sampling.model_dump()]).encode()
    )


def _answer(saved: "ModelFiles", settings: Settings, sampling: "Sampling", out: str | None, kind: Kind) -> None:
    from shoestring.inference.answering import Answerer, questions_for
    from shoestring.inference.journal import Journal

    questions = questions_for(settings, saved)
    answerer = Answerer(saved, settings, questions, sampling)
    journal = Journal(Path(out).expanduser(), _job(saved, answerer.prompts, settings, sampling)) if out else None
    answers = dict(journal.answers) if journal else {}
    if answers:
        say(f"Going on after {counted(len(answers), 'answer')} of {len(questions):,}.")
    with Display() as display:
        for index, answer in answerer.answers(display.progress, set(answers)):
            answers[index] = answer
            if journal:
                journal.add(index, answer)
    columns = list(dict.fromkeys(key for question in questions for key in question.row))
    names = itertools.chain(["prediction"], (f"prediction_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name not in columns)
    if name != "prediction":
        say(f"The data has a column named prediction, so the answers are in {name}.")
    write_rows(out, kind, [*columns, name], (each.row | {name: answers[index]} for index, each in enumerate(questions)))
    if journal:
        journal.path.unlink()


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
    **settings: object,
) -> None:
    """Answer each record of a table, or each line of a text file. A classifier labels them."""
    given = Settings.parse(settings | {"seq": seq, "data": data or None})
    kind = output_kind(out, jsonl=jsonl)
    from shoestring.inference.answering import answer_sampling
    from shoestring.models.saved import describe, locate, open_saved
    from shoestring.planning.execution import computing

    sampling = answer_sampling(max_tokens, temperature, seed)
    if describe(locate(model), model)[0].generates:
        with computing(given.threads), open_saved(model, checkpoint) as saved:
            _answer(saved, given, sampling, out, kind)
        return
    for_writing = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
        "system": given.system,
        "base_bits": given.base_bits,
    }
    if unused := [name for name, value in for_writing.items() if value is not None]:
        raise InputError(f"{flag(unused[0])} has no effect on a model that writes no text.\nLeave it out.")
    _label(model, checkpoint, given, out, kind)
