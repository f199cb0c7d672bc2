"""Turning trained matrices into factors, and saying what that cost."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoestring.growth import ranks
from shoestring.growth.snapshot import Snapshot
from shoestring.kernels.device import CPU, using
from shoestring.runs.folder import RunFolder

if TYPE_CHECKING:
    from shoestring.training.setup.run_setup import RunSetup

log = logging.getLogger(__name__)


def factorize(snapshot: Snapshot, setup: RunSetup, folder: RunFolder, step: int, check: Callable[[], None]) -> None:
    log.info("Factorizing. The error of each matrix, as a share of its norm:")
    with using(CPU):
        errors = ranks.factorize(snapshot, setup.job, check, transposed=setup.model_config.stores_transposed)
    layers = defaultdict[str, list[str]](list)
    for name, error in errors.items():
        _, layer, matrix = re.split(r"\.(\d+)\.", name.removesuffix(".weight"), maxsplit=1)
        short = matrix if matrix.endswith(("c_proj", "dense")) else matrix.rpartition(".")[2]
        layers[layer].append(f"{short} {error:.2f}")
    for layer, parts in layers.items():
        log.info("  layer %s: %s", layer, ", ".join(parts))
    folder.note(factorized={"step": step, "errors": errors})
