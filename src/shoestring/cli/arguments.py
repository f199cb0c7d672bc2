"""Arguments that several commands share. It loads no settings, so that `status` starts quickly."""

from typing import Annotated

from cyclopts import Parameter

from shoestring.errors import InputError

Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object.")]
Config = Annotated[str | None, Parameter(help="A TOML file of settings. Flags beat the file.")]
ModelPath = Annotated[
    str, Parameter(help="A run, a model's folder, a PEFT adapter, a GGUF file, or a name on the Hub or in Ollama.")
]
RunPath = Annotated[str, Parameter(help="The run folder.")]
CheckpointChoice = Annotated[
    str | None,
    Parameter(help="best, last or a step. Default: last, or best for a fine-tune with enough validation data."),
]
Files = Annotated[str, Parameter(help="Files, folders, globs and URLs.")]
Window = Annotated[
    int | None,
    Parameter(help="Tokens that the model sees. Default: what the data needs, up to its context.", metavar="N"),
]
Attended = Annotated[
    int | None,
    Parameter(
        help="Go past the model's context, attending to this many first, recent and retrieved tokens.", metavar="N"
    ),
]
Temperature = Annotated[float | None, Parameter(help="0 is greedy. Default: the model's own, or 0.8.")]
TopK = Annotated[int | None, Parameter(help="Choose among this many tokens. Default: the model's own, or all.")]
TopP = Annotated[
    float | None, Parameter(help="Choose within this much probability. Default: the model's own, or 0.95.")
]
Seed = Annotated[int | None, Parameter(help="Makes the text repeatable.")]
Stop = Annotated[
    list[str] | None,
    Parameter(help="End before this text. May be repeated.", metavar="TEXT", negative=(), allow_leading_hyphen=True),
]
AnswerTokens = Annotated[int | None, Parameter(help="In one answer. Default: 512.")]


def refuse_seq_with_window(seq: int | None, window: int | None) -> None:
    if seq and window:
        raise InputError("--seq has no effect with --window, which lets the text have any length.\nLeave it out.")
