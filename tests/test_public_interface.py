"""What a release has offered stays: each name in `released_interface.json`, with its arguments in their order.

For a new release, run this file to write the list again.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

RELEASED = Path(__file__).parent / "fixtures/released_interface.json"


def arguments(function):
    """Each is its name, its kind, and whether it is required."""
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [[p.name, p.kind.name, p.default is p.empty and p.kind not in variadic] for p in parameters]


def interface():
    """The constructors of what Shoestring only returns or raises are left out, as the docs do not show them."""
    found = {}
    for module in map(importlib.import_module, ("shoestring", "shoestring.optim", "shoestring.nn", "shoestring.loop")):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            found[full] = arguments(value) if inspect.isfunction(value) else []
            if not inspect.isclass(value):
                continue
            is_made_by_users = module.__name__ != "shoestring" and name not in ("Alarm", "Benchmark")
            for owner in (each for each in reversed(value.__mro__) if each.__module__.startswith("shoestring")):
                for key, member in vars(owner).items():
                    if (key == "__init__" and is_made_by_users) or not key.startswith("_"):
                        found[f"{full}.{key}"] = arguments(member) if inspect.isfunction(member) else []
            if dataclasses.is_dataclass(value):
                found |= {f"{full}.{field.name}": [] for field in dataclasses.fields(value)}
    cli = importlib.import_module("shoestring.cli")
    for command, (module, function) in cli._COMMANDS.items():
        for name, *_ in arguments(getattr(importlib.import_module(f"shoestring.cli.commands.{module}"), function)):
            found[f"{command} {name}"] = []
    return found


def test_every_released_name_and_argument_is_still_there():
    now = interface()
    for name, released in json.loads(RELEASED.read_text()).items():
        assert name in now
        positional = [each[:2] for each in released if each[1].startswith("POSITIONAL")]
        assert [each[:2] for each in now[name]][: len(positional)] == positional, name
        assert {each[0] for each in released} <= {each[0] for each in now[name]}, name
        assert {each[0] for each in now[name] if each[2]} <= {each[0] for each in released if each[2]}, name


if __name__ == "__main__":
    RELEASED.write_text(
        "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in interface().items()) + "\n}\n"
    )
