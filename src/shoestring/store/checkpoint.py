"""Saving the store's tensors as a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from shoestring.runs.checkpoints import Checkpoints, Progress
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec, TensorWriter
from shoestring.system.files import link_or_copy, sync
from shoestring.system.uncached import ALIGNMENT

Read = Callable[[Spec, range], Tensor]


def write_together(read: Read, specs: Sequence[Spec], path: Path) -> str:
    """Return the file's checksum."""
    writer = TensorWriter(specs, lambda _: path)
    for spec in specs:
        for rows in spec.tiles:
            writer.append(read(spec, rows))
    sync(path)
    return writer.checksum


def save(
    store: Store,
    read: Read,
    kinds: Mapping[str, Sequence[Spec]],
    checkpoints: Checkpoints,
    progress: Progress,
    carried: Mapping[Path, str] | None = None,
) -> None:
    """Link the `carried` files and each tensor that has a file of its own. Write the rest of each kind to one file."""
    with checkpoints.writing(progress) as (folder, checksums):
        for file, checksum in (carried or {}).items():
            link_or_copy(file, folder / file.name)
            checksums[file.name] = checksum
        for kind, specs in kinds.items():
            rest = []
            for spec in specs:
                if own := store.disk.share(spec.name):
                    name = f"{kind}-{spec.name}.safetensors"
                    link_or_copy(own[0], folder / name)
                    checksums[name] = own[1]
                else:
                    rest.append(spec)
            if rest:
                rest.sort(key=lambda spec: spec.nbytes % ALIGNMENT > 0)  # keeps the large ones aligned
                checksums[f"{kind}.safetensors"] = write_together(read, rest, folder / f"{kind}.safetensors")
