"""The command line. Results go to stdout and all else to stderr; only commands that compute import torch."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from shoestring.display.console import say, showing_log
from shoestring.errors import Interrupted, ShoestringError

_EXAMPLE = """Example:
  shoestring train faq.csv --out runs/faq --lora 16 \\
    --model HuggingFaceTB/SmolLM2-360M-Instruct
  shoestring chat runs/faq"""
_COMMANDS = {
    "ui": ("ui", "ui"),
    "train": ("train", "train"),
    "resume": ("train", "resume"),
    **{name: (name, name) for name in ("plan", "data", "synth", "status", "plot", "report")},
    "eval": ("evaluate", "evaluate"),
    **{name: (name, name) for name in ("generate", "chat", "predict", "export", "cache")},
    **{name: ("measure", name) for name in ("hardware", "benchmark", "autotune")},
}


def _app(chosen: str) -> App:
    app = App(
        name="shoestring",
        help="Train and fine-tune language models on the machine you already have.",
        help_prologue=None if chosen in _COMMANDS else _EXAMPLE,
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=False),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, (module, function)) in enumerate(_COMMANDS.items()):
        if chosen == name or chosen not in _COMMANDS:  # the others would only take time to load
            command = getattr(importlib.import_module(f"shoestring.cli.commands.{module}"), function)
            app.command(command, name=name, sort_key=order)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code."""
    try:
        with showing_log():
            return _app(arguments[0] if arguments else "")(list(arguments), exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        say(f"error: {error}\n       Add --help to see what the command takes.")
        return 2
    except ShoestringError as error:
        say("error: " + str(error).replace("\n", "\n       "))
        return error.exit_code
    except KeyboardInterrupt as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT)
        say(" ".join([f"S{str(stop)[1:]}.", *getattr(stop, "__notes__", [])]))
        return stop.exit_code
    except BrokenPipeError:  # the reader of the results, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        say(f"error: {error}")
        return 1


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks a character must not end the command
            stream.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:])
    gc.freeze()  # or Python would search all of torch for garbage as it exits
    sys.exit(code)
