"""Checkpoints and exact resume for any objects that have a `state_dict`."""

import contextlib
import math
import random
import uuid
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from filelock import FileLock, Timeout

from shoestring.errors import InputError
from shoestring.loop.state_files import read_state, write_state
from shoestring.mirror.mirror import Mirror
from shoestring.mirror.snapshots import Mirrored
from shoestring.monitoring.watchdog import Alarm
from shoestring.runs import formats
from shoestring.runs.checkpoints import STATE, WEIGHTS, Checkpoints, Progress
from shoestring.runs.folder import is_run
from shoestring.runs.metrics import Metrics
from shoestring.settings.schema import StrPath
from shoestring.system.files import read_json, write_json
from shoestring.system.uncached import checksum

_RECORD = "loop.json"
_RANDOM = f"{STATE}.safetensors"


def _random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state_all()} if torch.cuda.is_initialized() else {})


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, own in enumerate(state.get("cuda", [])[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(own, device)


class Checkpointer:
    """Entering it restores `objects` and the random state from the newest sound checkpoint, here or in the mirror.

    `step` and `tokens` then say where the loop stands. Leaving it waits for the mirror.
    """

    def __init__(
        self, folder: StrPath, *, keep: int = 3, mirror: str | None = None, accelerator: Any = None, **objects: Any
    ) -> None:
        if keep < 1:
            raise ValueError("keep must be 1 or more")
        objects = {name: value for name, value in objects.items() if value is not None}
        if unfit := [name for name, value in objects.items() if not hasattr(value, "load_state_dict")]:
            raise TypeError(f"{unfit[0]} has no state_dict and load_state_dict")
        self.step = self.tokens = 0
        self._folder = Path(folder).expanduser()
        self._keep = keep
        self._url = mirror
        self._accelerator = accelerator
        self._objects = {name: self._unwrapped(value) for name, value in objects.items()}
        self._checkpoints = Checkpoints(self._folder / "checkpoints")
        self._metrics = Metrics(self._folder / "metrics.jsonl")
        self._is_main = accelerator is None or accelerator.is_main_process
        self._stack = contextlib.ExitStack()
        self._mirror: Mirror | None = None
        self._is_open = False

    def _unwrapped(self, value: Any) -> Any:
        return (
            self._accelerator.unwrap_model(value) if self._accelerator and isinstance(value, torch.nn.Module) else value
        )

    def _file(self, name: str) -> str:
        return f"{WEIGHTS if isinstance(self._objects[name], torch.nn.Module) else STATE}-{name}.safetensors"

    def _meet(self) -> None:
        if self._accelerator:
            self._accelerator.wait_for_everyone()

    def _claim(self, stack: contextlib.ExitStack) -> None:
        record = read_json(self._folder / _RECORD) or {}
        if not record and (is_run(self._folder) or self._checkpoints.steps() or self._metrics.path.exists()):
            raise InputError(f"{self._folder} holds another program's checkpoints or metrics.\nChoose another folder.")
        formats.require_known(record.get("format", 0), formats.LOOP, self._folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self._folder / ".lock", timeout=0))
        except Timeout:
            raise InputError(
                f"another process is training in {self._folder}.\nStop it, or choose another folder."
            ) from None
        write_json(self._folder / _RECORD, record or {"format": formats.LOOP, "id": uuid.uuid4().hex})
        if self._url:
            self._mirror = Mirror(self._url, Mirrored(self._folder, (self._metrics.path.name, _RECORD)))
            stack.callback(self._mirror.close, 10.0)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self._is_main:
                self._claim(stack)
            self._meet()
            if self._checkpoints.steps():
                self.restore()
            self._meet()
            if self._is_main:
                self._checkpoints.clear_after(self.step)
                self._metrics.drop_after(self.step)
                self._submit()
            self._stack = stack.pop_all()
            self._is_open = True
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            self._is_open = False
            if self._mirror and error is None:
                self._mirror.wait()

    @property
    def best_step(self) -> int | None:
        """Of the checkpoint with the lowest `val_loss`. It is never pruned."""
        return self._checkpoints.best(self._metrics.val_losses())

    def restore(self, which: Literal["last", "best"] | int = "last") -> None:
        """To use the best model after training, or to go back after trouble."""
        if which == "best" and self.best_step is None:
            raise InputError(f"no checkpoint in {self._folder} has a val_loss.\nGive one to `save`.")
        with self._checkpoints.reading({"last": None, "best": self.best_step}.get(which, which)) as found:  # type: ignore[arg-type]
            if (saved := set(found.checksums) - {_RANDOM}) != set(map(self._file, self._objects)):
                names = ", ".join(sorted(name.partition("-")[2].removesuffix(".safetensors") for name in saved))
                raise InputError(f"{found.path} holds {names}.\nGive the same objects, under the same names.")
            for name, value in self._objects.items():
                value.load_state_dict(read_state(found.path / self._file(name)))
            states = read_state(found.path / _RANDOM)
            _set_random_state(states[self._accelerator.process_index % len(states) if self._accelerator else 0])
        self.step = found.progress.step
        self.tokens = found.progress.tokens

    def save(self, step: int, *, tokens: int = 0, val_loss: float | None = None) -> None:
        """After the update of that step, counted from 1. With Accelerate, every process must call it."""
        if not self._is_open or step < 1:
            raise ValueError("save within `with Checkpointer(...)`, at a step from 1")
        states = [_random_state()]
        if self._accelerator and self._accelerator.num_processes > 1:
            torch.distributed.all_gather_object(states := [{}] * self._accelerator.num_processes, _random_state())
        self.step = step
        self.tokens = tokens
        if self._is_main:
            self._write(states, val_loss)
        self._meet()

    def _write(self, random_states: list[dict[str, Any]], val_loss: float | None) -> None:
        later = [step for step in self._checkpoints.steps() if step > self.step]
        if later:  # the loop has gone back
            self._metrics.drop_after(self.step - 1)
        if val_loss is not None and math.isfinite(val_loss):
            self._metrics.append({"step": self.step, "val_loss": float(val_loss)})
            self._metrics.sync()
        if self.step in self._checkpoints.steps() and not later:
            return
        for step in (step for step in self._checkpoints.steps() if step == self.step):
            self._checkpoints.remove(step)
        with self._checkpoints.writing(Progress(self.step, self.tokens)) as (folder, checksums):
            states = {self._file(name): value.state_dict() for name, value in self._objects.items()}
            for name, state in (states | {_RANDOM: random_states}).items():
                write_state(state, folder / name)
                checksums[name] = checksum(folder / name)
        for step in later:
            self._checkpoints.remove(step)
        self._checkpoints.prune(self._keep, self.best_step)
        self._submit(anew=bool(later))

    def _submit(self, *, anew: bool = False) -> None:
        if self._mirror and self.step:
            if anew:
                self._mirror.forget_from(self.step)
            self._mirror.submit(self.step, self.best_step)

    def check_mirror(self) -> Alarm | None:
        """An alarm if the mirror has fallen behind, or been taken over."""
        return self._mirror.check() if self._mirror else None
