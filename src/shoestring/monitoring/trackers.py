"""Copies the metrics to Weights & Biases or TensorBoard. A tracker that fails is dropped with a warning."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shoestring.extras import need
from shoestring.runs.events import redacted
from shoestring.runs.metrics import Row

MEMORY_BYTES = {"wandb": 160_000_000, "tensorboard": 8_000_000}  # wandb starts a process of its own
_MODULES = {"wandb": ("wandb",), "tensorboard": ("tensorboard", "torch.utils.tensorboard")}
log = logging.getLogger(__name__)


class _Service(NamedTuple):
    write: Callable[[int, Mapping[str, Any]], None]
    close: Callable[[], None]


def _wandb(library: Any, folder: Path, run_id: str, _first_step: int, settings: Mapping[str, Any]) -> _Service:
    quiet = library.Settings(silent=True, console="off", x_disable_meta=True, x_disable_stats=True, init_timeout=30)
    run = library.init(id=run_id, resume="allow", name=folder.name, dir=folder, config=dict(settings), settings=quiet)
    run.define_metric("*", step_metric="step")  # wandb's own step could not go back to a checkpoint
    return _Service(lambda step, values: run.log({"step": step, **values}), run.finish)


def _tensorboard(library: Any, folder: Path, _run_id: str, first_step: int, _settings: Mapping[str, Any]) -> _Service:
    writer = library.SummaryWriter(
        folder / "tensorboard", purge_step=first_step + 1 if first_step else 0, flush_secs=10
    )

    def write(step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            (writer.add_text if isinstance(value, str) else writer.add_scalar)(name, value, step)

    return _Service(write, writer.close)


class Tracker:
    def __init__(self, name: str | None) -> None:
        """Imports the library now, so that it counts when the process is weighed."""
        self._name = name
        self._service: _Service | None = None
        self._libraries = [need(module, f"--track {name}") for module in _MODULES.get(name or "", ())]

    @contextlib.contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._service = None
            log.warning("Tracking with %s failed, and is off from here (%s).", self._name, redacted(str(error)))

    def start(self, folder: Path, run_id: str, first_step: int, settings: Mapping[str, Any]) -> None:
        self.close()
        if self._libraries:
            with self._only_warning():
                begin = _wandb if self._name == "wandb" else _tensorboard
                self._service = begin(self._libraries[-1], folder, run_id, first_step, settings)

    def record(self, row: Row) -> None:
        if self._service:
            with self._only_warning():
                self._service.write(row["step"], {name: value for name, value in row.items() if name != "step"})

    def close(self) -> None:
        service = self._service
        self._service = None
        if service:
            with self._only_warning():
                service.close()
