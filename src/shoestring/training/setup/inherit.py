"""The settings of a run that continues, or that branches from another."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from shoestring.data.readers.files import is_url
from shoestring.data.readers.sources import pinned, unpinned
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder
from shoestring.settings.declaration import flag
from shoestring.settings.presets import PRESETS
from shoestring.settings.rewards import absolute_reward, require_named_code
from shoestring.settings.schema import DECLARATIONS, EXECUTION, LENGTHS, RECIPE, Settings
from shoestring.settings.units import parse_duration
from shoestring.tasks import task_named, with_recognised_task

S = TypeVar("S", bound=Settings)


def _absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def split_origin(origin: str) -> tuple[Path, int | None]:
    """RUN or RUN@STEP."""
    path, _, step = origin.rpartition("@")
    return (Path(_absolute(path)), int(step)) if path and step.isdecimal() else (Path(_absolute(origin)), None)


def with_absolute_paths(settings: S) -> S:
    """So that a run can be resumed from any folder."""
    changes: dict[str, object] = {}
    models = ["teacher", "model"] if settings.is_tuning else ["teacher"]
    models += [] if settings.tokenizer in ("bpe", "code", "bytes") else ["tokenizer"]
    for name, value in settings.given().items():
        if name in ("data", "val"):
            changes[name] = tuple(map(_absolute, value))
        elif name == "reward":
            changes[name] = tuple(map(absolute_reward, value))
        elif name in ("out", "scratch", "cache", "mirror") or (name in models and os.path.exists(_absolute(value))):
            changes[name] = _absolute(value)
    return settings.changed(**changes)


def _differences(given: Settings, stored: Settings, names: Sequence[str]) -> list[str]:
    return [
        f"{flag(name)}: the run has {getattr(stored, name)}, and you asked for {getattr(given, name)}"
        for name in names
        if getattr(given, name) not in (None, getattr(stored, name))
    ]


def refuse_change(folder: RunFolder, differences: list[str], *, is_of_the_data: bool = False) -> InputError:
    otherwise = "give the same command another --out, to train anew"
    if folder.record().state != "finished" and folder.checkpoints.steps() and not is_of_the_data:
        otherwise = f"branch: --from {shlex.quote(str(folder.path))} --out NEW"
    return InputError(
        f"{folder.path} holds a run with another recipe.\n"
        + "".join(f"  {line}\n" for line in differences)
        + f"Leave these as they were to continue it, or {otherwise}"
    )


def starts_afresh(given: Settings, parent: RunFolder) -> bool:
    """Whether a branch has a schedule of its own, from step 0: with another objective, or data after the end."""
    if given.objective not in (None, parent.config().objective):
        return True
    is_at_the_end = parent.record().state == "finished" and split_origin(str(given.from_))[1] is None
    return is_at_the_end and bool(given.data) and not any(getattr(given, name) for name in LENGTHS)


def _as_stored(given: Settings, stored: Settings) -> Settings:
    """Leave out what the run has recorded more exactly: a model's full path, and the commit of data on the Hub."""
    for name in ("model", "teacher"):
        model = getattr(given, name)
        own = getattr(stored, name) or ""
        has_moved = os.path.isabs(own) and not os.path.exists(own)
        if model and (_absolute(model) == own or (has_moved and Path(model).name == Path(own).name)):
            given = given.changed(**{name: None})
    given = given.changed(reward=given.reward and tuple(map(absolute_reward, given.reward)))
    for name in ("data", "val"):
        asked = getattr(given, name) or ()
        known = getattr(stored, name) or ()
        if any(map(is_url, asked)) and [_absolute(a).rstrip("/") for a in asked] == [unpinned(k) for k in known]:
            given = given.changed(**{name: None})
    return given


def continuing(given: Settings, folder: RunFolder) -> Settings:
    stored = folder.settings()
    written = folder.written_settings().given()
    edits = {name: written[name] for name in RECIPE if name in written and written[name] != getattr(stored, name)}
    given = given.over(Settings().changed(**edits))  # an edit of config.toml asks for a change, as a flag does
    given = _as_stored(given, stored)
    time = folder.record().time
    differences = _differences(given, stored, [name for name in RECIPE if name not in LENGTHS])
    if given.time and (not time or parse_duration(given.time) != parse_duration(time)):
        differences.append(f"--time: the run has {time or f'{stored.steps} steps'}, and you asked for {given.time}")
    if given.from_ and not (stored.from_ and _same_origin(given.from_, stored.from_)):
        differences += _differences(given, stored, ["from_"])
    if differences:
        raise refuse_change(folder, differences)
    return given.changed(from_=None, time=None).over(stored)


def _same_origin(given: str, stored: str) -> bool:
    path, step = split_origin(stored)
    return split_origin(given) in ((path, step), (path, None))


def branching(given: Settings, parent: RunFolder) -> Settings:
    """The parent's recipe with the given changes, less whatever was derived from a value that changed."""
    stored = parent.settings()
    given = _as_stored(given, stored)
    structure = [name for name, declared in DECLARATIONS.items() if declared.branch_keeps]
    if given.objective and task_named(given.objective).head != parent.record().head:
        structure.append("objective")
    if stored.model in PRESETS and PRESETS[str(stored.model)].is_encoder:
        structure.append("seq")  # it has a row for each position
    if (parent.checkpoints.form() or {}).get("factors"):
        structure.append("sparse")
    if given.weight_bits == 8:  # larger weights than it can hold would be cut
        structure.append("weight_bits")
    fixed = _differences(given, stored, structure)
    if fixed:
        raise InputError(
            f"a branch keeps the shape of the model in {parent.path}.\n"
            + "".join(f"  {line}\n" for line in fixed)
            + "Leave these out, or leave out --from. To enlarge or factorize the model, use --grow."
        )
    changed = with_absolute_paths(given)
    dropped = [name for name in EXECUTION if not DECLARATIONS[name].follows]
    dropped += [name for name, declared in DECLARATIONS.items() if _differences(changed, stored, declared.follows)]
    if starts_afresh(given, parent):
        dropped += [*LENGTHS, "warmup", "schedule", "cooldown", "lr", "min_lr", "eval_every", "eval_tokens"]
    return given.over(stored.changed(**dict.fromkeys(dropped)))


def inherited(given: Settings, folder: RunFolder | None) -> tuple[Settings, RunFolder | None]:
    """The settings of the run in `folder`, and the run that it continues or branches from."""
    earlier = None
    if folder and folder.has_started:
        earlier = folder
        settings = continuing(given, folder)
    elif given.from_:
        earlier = RunFolder.existing(split_origin(given.from_)[0])
        if not earlier.has_started:
            raise InputError(f"{earlier.path} has not begun to train.\nBranch from a run that has a checkpoint.")
        settings = branching(with_recognised_task(given), earlier)
    else:
        settings = given
    if earlier:
        require_named_code(settings.reward, given.reward, str(earlier.path))
    paths = {name: tuple(map(pinned, value)) for name in ("data", "val") if (value := getattr(settings, name))}
    return settings.changed(**paths), earlier
