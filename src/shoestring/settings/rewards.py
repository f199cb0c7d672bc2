"""What `--reward` names. A reward in a file is a program, and runs only when the command itself names it."""

import os
import shlex
from collections.abc import Sequence

from shoestring.errors import InputError

BUILT_IN = ("exact", "number", "json")


def parse_reward(text: str) -> tuple[str, str]:
    """The file, which is empty for a built-in reward, and the function."""
    file, _, function = text.rpartition(":")
    if text not in BUILT_IN and not (file.endswith(".py") and function.isidentifier()):
        raise ValueError(f"write {', '.join(BUILT_IN)} or FILE.py:FUNCTION")
    return file, function


def absolute_reward(text: str) -> str:
    file, function = parse_reward(text)
    return f"{os.path.abspath(os.path.expanduser(file))}:{function}" if file else function


def require_named_code(rewards: Sequence[str] | None, named: Sequence[str] | None, source: str) -> None:
    """`rewards` come from that run or config, and `named` from the command."""
    code = [reward for reward in rewards or () if reward not in BUILT_IN]
    if code and not named:
        flags = " ".join(f"--reward {shlex.quote(reward)}" for reward in rewards or ())
        raise InputError(
            f"{source} names the reward {code[0]}, which is a program, and it was not run.\n"
            f"If you trust it, add: {flags}"
        )
