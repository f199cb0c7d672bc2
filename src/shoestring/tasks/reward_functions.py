"""Scoring sampled answers: by a built-in rule, or by the user's function, called as TRL's GRPOTrainer calls it."""

import asyncio
import functools
import importlib.util
import inspect
import math
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from shoestring.data.chat.reasoning import without_reasoning
from shoestring.data.numbers import last_number
from shoestring.errors import InputError
from shoestring.settings.rewards import absolute_reward, parse_reward
from shoestring.system.signals import TimedOut, time_limit
from shoestring.tasks.scores import is_exact, is_json, is_same_number

LONGEST_CALL_S = 60.0
_SHOWN = 200  # characters of a prompt or a result
_BUILT_IN: dict[str, Callable[[str, str], bool]] = {
    "exact": is_exact,
    "number": is_same_number,
    "json": lambda answer, _: is_json(answer),
}


def _described(error: BaseException, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def _package(folder: Path) -> str:
    """Import the package that the folder is, and return its name. Any other folder is made into one."""
    top = folder
    while (top / "__init__.py").is_file() and top.name.isidentifier():
        top = top.parent
    # As a script can, the file imports the modules beside it; and as under `python -m`, those of its project.
    roots = [folder, top, *([Path.cwd()] if folder.is_relative_to(Path.cwd()) else [])]
    sys.path += [root for root in dict.fromkeys(map(str, roots)) if root not in sys.path]
    importlib.invalidate_caches()
    if top != folder:
        parts = folder.relative_to(top).parts
        spec = importlib.util.find_spec(parts[0])
        if spec and str(top / parts[0]) in (spec.submodule_search_locations or ()):
            return importlib.import_module(".".join(parts)).__name__
    package = ModuleType(f"shoestring_rewards_{zlib.crc32(bytes(folder)):x}")  # no name, or one that is taken
    package.__path__ = [str(folder)]
    return sys.modules.setdefault(package.__name__, package).__name__


def _module(file: str) -> ModuleType:
    path = Path(file)
    if not path.is_file():
        raise InputError(f"the reward's file {file} does not exist.\nCheck the path in --reward.")
    try:
        spec = importlib.util.spec_from_file_location(f"{_package(path.parent)}.{path.stem.replace('.', '_')}", file)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(path.read_bytes(), file, "exec"), vars(module))  # never a stale .pyc of a mended file
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} failed as it was loaded: {_described(error, file)}.\nRepair it.") from error
    return module


def _trl_arguments(record: Mapping[str, Any], texts: list[str], ids: list[list[int]], step: int) -> dict[str, Any]:
    """A prompt that is a list of turns in the data is given so, and its answers too. All other columns come along."""
    row = record["row"]
    is_conversational = not isinstance(row.get("prompt"), str) and any(
        isinstance(row.get(key), list) for key in ("prompt", "messages", "conversations")
    )
    turns = [{key: value for key, value in turn.items() if key != "weight"} for turn in record["messages"]]
    prompt = turns if is_conversational else turns[-1]["content"]
    return {
        **{key: [value for _ in texts] for key, value in row.items() if key != "prompt"},
        "prompts": [prompt for _ in texts],
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if is_conversational else texts,
        "completion_ids": ids,
        "trainer_state": SimpleNamespace(global_step=max(0, step - 1)),
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }


def _as_numbers(result: Any, count: int) -> list[float | None] | None:
    try:
        values = [None if value is None else float(value) for value in result if not isinstance(value, str | bytes)]
    except (TypeError, ValueError, RuntimeError):
        return None
    is_sound = len(values) == count and all(value is None or math.isfinite(value) for value in values)
    return values if is_sound and not isinstance(result, Mapping) else None


def _failure(reward: str, what: str, record: Mapping[str, Any]) -> InputError:
    prompt = record["messages"][-1]["content"][:_SHOWN]
    return InputError(
        f"the reward {reward} {what}, for {record['place']}: {prompt!r}\nRepair it, and run the same command again."
    )


class Rewards:
    def __init__(self, names: Sequence[str]) -> None:
        """Loads the users' files now, so that they count when the process is weighed."""
        self._names = names
        self._functions: dict[str, Callable[..., Any]] = {}
        load = functools.cache(_module)
        for name in names:
            file, function = parse_reward(absolute_reward(name))
            if file:
                if not callable(found := getattr(load(file), function, None)):
                    raise InputError(f"{file} has no function named {function}.\nCheck the name in --reward.")
                self._functions[name] = found

    def _call(self, name: str, record: Mapping[str, Any], arguments: dict[str, Any]) -> list[float | None]:
        function = self._functions[name]
        parameters = inspect.signature(function).parameters
        count = len(arguments["completions"])
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
        try:
            with time_limit(LONGEST_CALL_S):
                result = function(**arguments)
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except TimedOut:
            raise _failure(name, f"did not return within {LONGEST_CALL_S:g} seconds", record) from None
        except (Exception, SystemExit) as error:
            file = parse_reward(absolute_reward(name))[0]
            raise _failure(name, f"raised {_described(error, file)}", record) from error
        if (values := _as_numbers(result, count)) is None:
            raise _failure(name, f"returned {repr(result)[:_SHOWN]}, not a number for each of {count} answers", record)
        return values

    def _built_in(self, name: str, record: Mapping[str, Any], texts: list[str]) -> list[float | None]:
        expected = (record["expected"] or "").strip()
        accepted = [each.strip() for each in record.get("accepted") or [expected]]
        has_number = any(last_number(each) is not None for each in accepted)
        if (name == "exact" and not expected) or (name == "number" and not has_number):
            raise InputError(
                f"--reward {name} needs {'a number' if expected else 'an answer'} to compare with, and "
                f"{record['place']} has none.\nAdd it, or name its column: --columns prompt=A,response=B."
            )
        return [float(any(_BUILT_IN[name](without_reasoning(text), each) for each in accepted)) for text in texts]

    def of(self, record: Mapping[str, Any], texts: list[str], ids: list[list[int]], step: int) -> list[float]:
        """For the answers to one prompt. A function gives None where it does not apply."""
        columns = [
            self._call(name, record, _trl_arguments(record, list(texts), ids, step))
            if name in self._functions
            else self._built_in(name, record, texts)
            for name in self._names
        ]
        rows = [[value for value in row if value is not None] for row in zip(*columns, strict=True)]
        if not all(rows):
            raise _failure(" and ".join(self._names), "returned None", record)
        return [math.fsum(row) for row in rows]
