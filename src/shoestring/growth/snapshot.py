"""A run's weights and optimizer state at rest in files, read and replaced in rows. No file is ever changed."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from shoestring.kernels.buffers import host_empty
from shoestring.kernels.optimizer import state_8bit
from shoestring.kernels.optimizer.fp8 import widened
from shoestring.optim.param_updater import ParamUpdater
from shoestring.planning.sharing import RESIDUAL_MARK
from shoestring.store.tensor_files import Source, Spec, Stored, TensorWriter

Rows = Callable[[range], Tensor]  # as float32
ASLEEP_MARK = "@asleep"


def read(source: Source, rows: range | None = None) -> Tensor:
    rows = source.spec.rows if rows is None else rows
    source.read(rows, tensor := host_empty(len(rows), *source.spec.shape[1:], dtype=source.spec.dtype))
    return tensor


class Snapshot:
    def __init__(self, tensors: Mapping[str, Source], scratch: Path) -> None:
        self.tensors = dict(tensors)
        self._scratch = scratch
        self._numbers = itertools.count()

    def rows_of(self, name: str) -> Rows:
        source = self.tensors[name]
        return lambda rows: widened(read(source, rows))

    def stored(self, spec: Spec, rows: range) -> Tensor:
        return read(self.tensors[spec.name], rows)

    def whole(self, name: str) -> Tensor:
        return widened(read(self.tensors[name]))

    def moments(self, param_updater: ParamUpdater) -> Iterator[tuple[int, Rows]]:
        """Each slot that the weight has state for, by its number, however it is stored."""
        for slot, spec in enumerate(param_updater.state):
            if spec.name in self.tensors:
                yield slot, self._decoding(param_updater, slot) if spec.dtype == torch.int8 else self.rows_of(spec.name)

    def _decoding(self, param_updater: ParamUpdater, slot: int) -> Rows:
        source = self.tensors[param_updater.state[slot].name]
        signed = param_updater.slots[slot].code == "signed"

        def decode(rows: range) -> Tensor:
            result = host_empty(len(rows), *param_updater.spec.shape[1:])
            for number, part in enumerate(param_updater.parts):
                if (start := max(rows.start, part.start)) < (stop := min(rows.stop, part.stop)):
                    data = read(source, range(number, number + 1))
                    values = state_8bit.decode(data, (len(part), *result.shape[1:]), signed=signed)
                    result[start - rows.start : stop - rows.start] = values[start - part.start : stop - part.start]
            return result

        return decode

    def _write(self, spec: Spec, blocks: Iterable[Tensor]) -> None:
        self._scratch.mkdir(parents=True, exist_ok=True)
        writer = TensorWriter([spec], lambda _: self._scratch / f"changed-{next(self._numbers)}.safetensors")
        for block in blocks:
            writer.append(block.to(spec.dtype).contiguous())
        self.tensors[spec.name] = Source(spec, Stored(spec, writer.path, writer.data_offset).read)

    def set(self, spec: Spec, values: Rows | Tensor) -> None:
        self._write(spec, [values] if isinstance(values, Tensor) else map(values, spec.tiles))

    def set_moment(self, param_updater: ParamUpdater, slot: int, values: Rows) -> None:
        spec = param_updater.state[slot]
        signed = param_updater.slots[slot].code == "signed"

        def encode(part: range) -> Tensor:
            data = torch.zeros(1, spec.shape[1], dtype=torch.int8)
            state_8bit.encode(values(part).contiguous(), data, signed=signed)
            return data

        self._write(spec, map(encode, param_updater.parts) if spec.dtype == torch.int8 else map(values, spec.tiles))

    def rename(self, new_name: Callable[[str], str]) -> None:
        self.tensors = {
            new_name(name): Source(Spec(new_name(name), source.spec.shape, source.spec.dtype), source.read)
            for name, source in self.tensors.items()
        }

    def drop_residuals(self) -> None:
        """What gradient compression still owed to the weights as they were."""
        self.tensors = {name: source for name, source in self.tensors.items() if RESIDUAL_MARK not in name}

    @property
    def pruned_directions(self) -> list[Source]:
        return [self.tensors[name] for name in sorted(self.tensors) if name.endswith(ASLEEP_MARK)]
