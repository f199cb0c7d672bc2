"""Many small runs whose loss matters and whose speed does not: one on each core."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import shoestring


def _loss(settings: Mapping[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as out:
        loss = shoestring.train(
            out=out, threads=1, eval_every=settings["steps"], **{"eval_tokens": 65536, **settings}
        ).val_loss
    assert loss is not None
    return loss


def final_losses(runs: Iterable[Mapping[str, Any]]) -> Iterator[float]:
    """The validation loss at the end of each, in order."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(os.cpu_count(), context) as workers:
        yield from workers.map(_loss, ({"cache": cache, **run} for run in runs))
