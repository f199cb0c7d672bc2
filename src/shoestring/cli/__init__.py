"""The command line. Results go to stdout and all else to stderr; only commands that compute import torch."""

import os
import signal
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

from shoestring.cli import chat, data, evaluate, export, generate, plan, plot, status, train
from shoestring.cli.console import say, showing_log
from shoestring.errors import Interrupted, ShoestringError


def _app() -> App:
    app = App(
        name="shoestring",
        help="Train and fine-tune language models on the machine you already have.",
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=False),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    commands: dict[str, Callable[..., int | None]] = {
        "train": train.train,
        "resume": train.resume,
        "plan": plan.plan,
        "data": data.data,
        "status": status.status,
        "plot": plot.plot,
        "eval": evaluate.evaluate,
        "generate": generate.generate,
        "chat": chat.chat,
        "export": export.export,
    }
    for order, (name, command) in enumerate(commands.items()):
        app.command(command, name=name, sort_key=order)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code."""
    try:
        with showing_log():
            return _app()(list(arguments), exit_on_error=False, print_error=False) or 0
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
    sys.exit(run(sys.argv[1:]))
