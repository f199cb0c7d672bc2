"""Where our weights lie in the files of a transformers model, whose names and shapes may differ from its modules'.

transformers' own table of conversions says so. Those that are followed here only rename, stack, join or split
tensors along their first sides, so each part of a weight is a run of values in a file.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from shoestring.models.hf.skeleton import Skeleton
from shoestring.models.hf.trial.staging import Staging
from shoestring.store.tensor_files import FLOATS, Reader, Spec, Stored

_STACKING = ((("MergeModulelist", 0),), (("MergeModulelist", 0), ("Concatenate", 1)))
_JOINING = ((("Concatenate", 0),),)
_SPLITTING = ((("Chunk", 0),), (("Split", 0),))


class Slice(NamedTuple):
    """Values that follow each other both in a file's tensor and in a weight."""

    stored: Stored
    stored_start: int
    weight: str
    weight_start: int  # in the order of the file, if that has the weight transposed
    length: int


def _operations(converter: Any) -> tuple[tuple[str, int | None], ...]:
    return tuple((type(each).__name__, getattr(each, "dim", None)) for each in converter.operations)


def _is_followed(converter: Any) -> bool:
    return _operations(converter) in (*_STACKING, *_JOINING, *_SPLITTING)


def unknown_conversion(staging: Staging) -> str | None:
    """The name of one that the text model needs, and that is not followed here."""
    skeleton = staging.skeleton
    owners = {skeleton.described[name].owner for name in (*staging.whole.weights, staging.head.matrix)}
    for converter in get_model_conversion_mapping(skeleton.model):
        if isinstance(converter, WeightConverter) and not _is_followed(converter):
            scope = converter.scope_prefix or ""
            if any(target in name and scope in name for target in converter.target_patterns for name in owners):
                return " and ".join(name for name, _ in _operations(converter))
    return None


def _by_owner(skeleton: Skeleton, found: Mapping[str, Stored]) -> Iterator[tuple[Stored, int, str, int, int]]:
    """Like runs, of the model's own tensors."""
    transforms = get_model_conversion_mapping(skeleton.model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    shapes = skeleton.shapes
    gathered: defaultdict[str, defaultdict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(found, key=dot_natural_key):
        stored = found[key]
        name, pattern = rename_source_key(key, renamings, converters, skeleton.model.base_model_prefix, shapes)
        if name not in shapes and key in shapes:
            name = key
            pattern = None
        if name not in shapes or stored.spec.dtype not in FLOATS:
            continue
        if pattern is None:
            if stored.spec.shape == (shapes[name] or (1,)):
                yield stored, 0, name, 0, math.prod(shapes[name])
        elif _operations(by_pattern[pattern]) in _SPLITTING:
            targets = by_pattern[pattern].target_patterns
            names = [name.replace(targets[0], target) for target in targets]
            sizes = [math.prod(shapes.get(each, (0,))) for each in names]
            if sum(sizes) == math.prod(stored.spec.shape):
                yield from ((stored, sum(sizes[:i]), names[i], 0, sizes[i]) for i in range(len(names)))
        elif _is_followed(by_pattern[pattern]):
            gathered[name][pattern].append(stored)
    for name, sources in gathered.items():
        converter = by_pattern[next(iter(sources))]
        lists = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
        groups = zip(*lists, strict=False) if _operations(converter) in _STACKING else lists
        start = 0
        for stored in (each for group in groups for each in group):
            yield stored, 0, name, start, (count := math.prod(stored.spec.shape))
            start += count


def runs_in(skeleton: Skeleton, found: Mapping[str, Stored]) -> list[Slice]:
    parts = defaultdict(list)
    for name, described in skeleton.described.items():
        parts[described.owner].append(name)
    runs = []
    for stored, stored_start, owner, start, count in _by_owner(skeleton, found):
        names = parts[skeleton.aliases[owner]]
        size = math.prod(skeleton.described[names[0]].shape) if names else 1
        for name in names[start // size : -(-(start + count) // size)]:
            offset = skeleton.described[name].offset
            first = max(start, offset)
            stop = min(start + count, offset + size)
            runs.append(Slice(stored, stored_start + first - start, name, first - offset, stop - first))
    return runs


def whole_weights(skeleton: Skeleton, runs: Iterable[Slice]) -> dict[str, list[Slice]]:
    """Those of which the files have every value. Of tied tensors, the first copy counts."""
    by_start: defaultdict[str, dict[int, Slice]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run.stored.spec.name != run.weight):
        by_start[run.weight].setdefault(run.weight_start, run)
    return {
        name: list(found.values())
        for name, found in by_start.items()
        if sum(run.length for run in found.values()) == math.prod(skeleton.described[name].shape)
    }


def _read_values(runs: Iterable[Slice], start: int, into: Tensor) -> None:
    for run in runs:
        first = max(start, run.weight_start)
        stop = min(start + len(into), run.weight_start + run.length)
        if first < stop:
            spec = run.stored.spec
            flat = Stored(Spec(spec.name, (math.prod(spec.shape),), spec.dtype), run.stored.path, run.stored.offset)
            shift = run.stored_start - run.weight_start
            flat.read(range(first + shift, stop + shift), into[first - start : stop - start])


def reader(skeleton: Skeleton, name: str, runs: list[Slice]) -> Reader:
    """Of float32."""
    described = skeleton.described[name]

    def read(rows: range, into: Tensor) -> None:
        _read_values(runs, rows.start * math.prod(described.shape[1:]), into.view(-1))

    def read_transposed(rows: range, into: Tensor) -> None:
        outputs, inputs = described.shape
        height = max(1, 2**18 // outputs)
        for start in range(0, inputs, height):
            block = torch.empty(min(height, inputs - start), outputs)
            _read_values(runs, start * outputs, block.view(-1))
            np.copyto(into.numpy()[:, start : start + height], block.numpy()[:, rows.start : rows.stop].T)

    return read_transposed if described.is_transposed else read
