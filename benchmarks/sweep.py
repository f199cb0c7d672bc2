"""Many runs whose loss matters and whose speed does not, side by side on the cores."""

import hashlib
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import shoestring


def _folder_name(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _loss(settings: Mapping[str, Any], *, cache: Path, keep: Path | None, threads: int) -> float:
    with tempfile.TemporaryDirectory() as temporary:
        out = keep / _folder_name(settings) if keep else temporary
        defaults = {"cache": str(cache), "eval_every": settings["steps"], "eval_tokens": 65536}
        loss = shoestring.train(out=str(out), threads=threads, **defaults | dict(settings)).val_loss
    assert loss is not None
    return loss


def final_losses(runs: Iterable[Mapping[str, Any]], keep: Path | None = None) -> Iterator[float]:
    """The validation loss at the end of each, in order. Runs in a folder `keep` go on from where they stopped."""
    runs = list(runs)
    cores = os.cpu_count() or 1
    threads = max(1, cores // len(runs))
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(cores, context) as workers:
        yield from workers.map(partial(_loss, cache=Path(cache), keep=keep, threads=threads), runs)
