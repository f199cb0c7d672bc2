"""`eval`."""

import json
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import AnswerTokens, Attended, CheckpointChoice, Files, Json, ModelPath, Stop, Window
from shoestring.cli.commands.predict import PassageColumn, Passages
from shoestring.cli.flags import takes_settings
from shoestring.display.comparison import SCORE_NAMES
from shoestring.display.console import print_table
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.runs.task_scores import TASK_SCORE_NAMES, format_score
from shoestring.settings.schema import Settings


@takes_settings(["columns", "system", "skip_bad", "overlong", "base_bits", "memory", "scratch", "threads"])
def evaluate(
    model: ModelPath,
    /,
    *data: Files,
    checkpoint: CheckpointChoice = None,
    eval_tokens: Annotated[str | None, Parameter(help="Score about this many tokens. Default: all.")] = None,
    seq: Window = None,
    window: Attended = None,
    generate: Annotated[bool, Parameter(help="Also write answers, and score them against the data's.")] = False,
    max_tokens: AnswerTokens = None,
    stop: Stop = None,
    passages: Passages = None,
    passage_column: PassageColumn = None,
    as_json: Json = False,
    **settings: object,
) -> None:
    """Measure the loss on text or on answers, or the scores of labels, entities, search and multiple choice."""
    given = Settings.parse(settings | {"seq": seq})
    if not generate and (max_tokens is not None or stop or given.base_bits):
        raise InputError("--max-tokens, --stop and --base-bits have no effect without --generate.\nLeave them out.")
    if generate and (window or eval_tokens):
        raise InputError(
            "--generate answers every record, in the model's context.\nLeave out --window and --eval-tokens."
        )
    from shoestring.inference.model import LanguageModel

    reading = given.model_dump(include={"columns", "system", "skip_bad", "overlong"})
    scores = {}
    with Display() as display:
        if generate:  # in 8 bits, as `predict` writes them
            with LanguageModel(model, checkpoint, given, display.progress, packs_from=0) as loaded:
                scores = loaded.score_answers(*data, max_tokens=max_tokens, stop=stop, **reading)
        with LanguageModel(model, checkpoint, given.changed(base_bits=None), display.progress, window) as loaded:
            reading |= {"passages": passages, "passage_column": passage_column}
            result = loaded.evaluate(*data, eval_tokens=eval_tokens, **reading)
    if as_json:
        fields = asdict(result)
        print(json.dumps(fields.pop("scores") | fields | scores))
        return
    if result.accuracy_normalized is not None:
        scores |= {"accuracy": result.accuracy or 0.0, "accuracy_normalized": result.accuracy_normalized}
    if result.bpb is None:
        table = {TASK_SCORE_NAMES[name]: format_score(name, value, 2) for name, value in result.scores.items()}
        table |= {"Loss": f"{result.loss:.4f}", "Texts": f"{result.tokens:,}"}
    else:
        table = {
            **{SCORE_NAMES[name]: f"{value:.1%}" for name, value in scores.items()},
            "Loss": f"{result.loss:.4f}",
            "Perplexity": f"{result.perplexity:,.2f}",
            "Bits per byte": f"{result.bpb:.4f}",
            "Tokens": f"{result.tokens:,}",
        }
    if result.overlong:
        table["Records skipped" if given.overlong == "skip" else "Records cut"] = f"{result.overlong:,}"
    print_table(table)
