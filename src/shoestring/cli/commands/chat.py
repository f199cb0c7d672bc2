"""`chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from cyclopts import Parameter

from shoestring.cli.arguments import (
    Attended,
    CheckpointChoice,
    ModelPath,
    Seed,
    Stop,
    Temperature,
    TopK,
    TopP,
    Window,
    refuse_seq_with_window,
)
from shoestring.cli.flags import takes_settings
from shoestring.display.console import say, show
from shoestring.settings.schema import Settings


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and history
    say("/new forgets the conversation. /exit or Ctrl-D ends it.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


@takes_settings(["base_bits", "memory", "scratch", "threads"])
def chat(
    model: ModelPath,
    /,
    *,
    prompt: Annotated[str | None, Parameter(help="Answer this and exit.", allow_leading_hyphen=True)] = None,
    system: Annotated[str | None, Parameter(help="The system prompt. Default: the model's own.")] = None,
    max_tokens: Annotated[int | None, Parameter(help="In one reply. Default: 1,024.")] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    seq: Window = None,
    window: Attended = None,
    checkpoint: CheckpointChoice = None,
    **settings: Any,
) -> None:
    """Talk with a model. Each line of input is a turn, and the model remembers the earlier ones."""
    from shoestring.inference.model import WORTH_PACKING, LanguageModel
    from shoestring.inference.sampling import Sampling

    refuse_seq_with_window(seq, window)
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    Sampling.parse(options | {"stop": stop})
    opening = [{"role": "system", "content": system}] if system else []
    given = Settings.parse(settings | {"seq": seq})
    with LanguageModel(model, checkpoint, given, lambda *_: None, window, packs_from=WORTH_PACKING) as loaded:
        loaded.preload()
        messages = opening
        for line in filter(str.strip, _typed_lines() if prompt is None else [prompt]):
            if line.strip() == "/exit":
                break
            if line.strip() == "/new":
                messages = opening
                continue
            messages = [*messages, {"role": "user", "content": line}]
            reply = ""
            try:
                for text in loaded.stream_chat(messages, stop=stop, **options):
                    show(text if reply else text.removeprefix(" "), end="")
                    reply += text
            except KeyboardInterrupt:  # on a terminal it only cuts the reply short
                if prompt is not None or not sys.stdin.isatty():
                    raise
            print(flush=True)
            messages.append({"role": "assistant", "content": reply.removeprefix(" ")})
