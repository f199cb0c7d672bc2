"""Widening and deepening a snapshot, a tile at a time, without changing what the model computes."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from shoestring.growth.factors import RANK_AXES
from shoestring.growth.new_values import gain_factor, overlay, starts_at_zero
from shoestring.growth.snapshot import Rows, Snapshot
from shoestring.kernels.buffers import host_empty
from shoestring.nn.weights import Weight
from shoestring.planning.plan import Job
from shoestring.randomness import derive_seed
from shoestring.settings.growth.model_shape import layer_places, moved
from shoestring.settings.presets import Shape


def _zeros(shape: tuple[int, ...], rows: range) -> Tensor:
    return host_empty(len(rows), *shape[1:]).zero_()


def _random(weight: Weight, seed: int, rows: range) -> Tensor:
    return weight.fill(host_empty(len(rows), *weight.spec.shape[1:]), rows, seed)


def _padded(old: Rows, height: int, fresh: Rows, factor: float = 1.0) -> Rows:
    def read(rows: range) -> Tensor:
        kept = range(rows.start, min(rows.stop, height))
        return (overlay(fresh(rows), old(kept)) if kept else fresh(rows)).mul_(factor)

    return read


def _pad_pruned(snapshot: Snapshot, new: Job) -> None:
    factors = {w.spec.name: (w, axis) for f in new.model.factored for w, axis in zip(f.triple, RANK_AXES, strict=True)}
    for spec in [source.spec for source in snapshot.pruned_directions if len(source.spec.shape) == 2]:
        weight, axis = factors[spec.name.partition("@")[0]]
        shape = tuple(spec.shape[i] if i == axis else size for i, size in enumerate(weight.spec.shape))
        padded = _padded(snapshot.rows_of(spec.name), spec.shape[0], functools.partial(_zeros, shape))
        snapshot.set(replace(spec, shape=shape), padded)


def grow(
    snapshot: Snapshot, old: Job, new: Job, shapes: tuple[Shape, Shape], step: int, check: Callable[[], None]
) -> None:
    """New moments are zero. With a second beta of 0.95, no step from there is over a tenth larger than usual."""
    places = layer_places(*(shape.layers for shape in shapes))
    seed = derive_seed(new.seed, "growth", step)
    states = {moved(weight.spec.name, places): dict(snapshot.moments(p)) for weight, p in old.param_updaters.items()}
    snapshot.rename(lambda name: moved(name, places))
    for weight, param_updater in new.param_updaters.items():
        check()
        name = weight.spec.name
        source = snapshot.tensors.get(weight.spec.name)
        if source and source.spec.shape == weight.spec.shape:
            continue
        is_zero = starts_at_zero(name, in_new_block=source is None)
        fresh = functools.partial(_zeros, weight.spec.shape) if is_zero else functools.partial(_random, weight, seed)
        if source is None:
            snapshot.set(weight.spec, fresh)
            continue
        height = source.spec.shape[0]
        factor = gain_factor(*(shape.width for shape in shapes)) if weight.role == "gain" else 1.0
        snapshot.set(weight.spec, _padded(snapshot.rows_of(name), height, fresh, factor))
        for slot, moment in states[name].items():
            zeros = functools.partial(_zeros, param_updater.slots[slot].shape)
            snapshot.set_moment(param_updater, slot, _padded(moment, height, zeros))
    _pad_pruned(snapshot, new)
