"""`eval`."""

import json
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import AnswerTokens, Attended, CheckpointChoice, Files, Json, ModelPath, Window
from shoestring.cli.flags import takes_settings
from shoestring.display.comparison import SCORE_NAMES
from shoestring.display.console import print_table
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.settings.schema import Settings


def _score_answers(model: str, checkpoint: str | None, settings: Settings, max_tokens: int | None) -> dict[str, float]:
    from shoestring.inference.answering import Answerer, answer_sampling, questions_for
    from shoestring.inference.scores import scores
    from shoestring.models.saved import open_saved
    from shoestring.planning.execution import computing

    sampling = answer_sampling(max_tokens)
    with computing(settings.threads), open_saved(model, checkpoint) as saved, Display() as display:
        if not saved.config.generates:
            raise InputError(f"--generate has no effect on {model}, which writes no text.\nLeave it out.")
        questions = questions_for(settings, saved)
        if unanswered := [question.place for question in questions if question.expected is None]:
            raise InputError(f"{unanswered[0]} has no answer to compare with.\nAdd one, or use `shoestring predict`.")
        answers = dict(Answerer(saved, settings, questions, sampling).answers(display.progress))
    return scores([answers[index] for index in range(len(questions))], [str(each.expected) for each in questions])


@takes_settings(["columns", "system", "skip_bad", "base_bits", "memory", "scratch", "threads"])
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
    as_json: Json = False,
    **settings: object,
) -> None:
    """Measure loss and perplexity on text or on answers, or accuracy on labels and on multiple choice."""
    given = Settings.parse(settings | {"seq": seq})
    if not generate and (max_tokens is not None or given.base_bits):
        raise InputError("--max-tokens and --base-bits have no effect without --generate.\nLeave them out.")
    if generate and (window or eval_tokens):
        raise InputError(
            "--generate answers every record, in the model's context.\nLeave out --window and --eval-tokens."
        )
    from shoestring.inference.model import LanguageModel

    scores = _score_answers(model, checkpoint, given.changed(data=data), max_tokens) if generate else {}
    with (
        Display() as display,
        LanguageModel(model, checkpoint, given.changed(base_bits=None), display.progress, window) as loaded,
    ):
        result = loaded.evaluate(
            *data, eval_tokens=eval_tokens, columns=given.columns, system=given.system, skip_bad=given.skip_bad
        )
    if as_json:
        print(json.dumps(asdict(result) | scores))
        return
    if result.accuracy_normalized is not None:
        scores |= {"accuracy": result.accuracy or 0.0, "accuracy_normalized": result.accuracy_normalized}
    elif result.accuracy is not None:
        print_table({"Accuracy": f"{result.accuracy:.2%}", "Loss": f"{result.loss:.4f}", "Texts": f"{result.tokens:,}"})
        return
    print_table(
        {
            **{SCORE_NAMES[name]: f"{value:.1%}" for name, value in scores.items()},
            "Loss": f"{result.loss:.4f}",
            "Perplexity": f"{result.perplexity:,.2f}",
            "Bits per byte": f"{result.bpb:.4f}",
            "Tokens": f"{result.tokens:,}",
        }
    )
