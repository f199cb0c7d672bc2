"""Saving the store's tensors as a checkpoint."""

from collections.abc import Mapping, Sequence

from shoestring.runs.checkpoints import Checkpoints, Progress
from shoestring.runs.files import link_or_copy, sync
from shoestring.runs.uncached import ALIGNMENT
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec, TensorWriter


def save(store: Store, kinds: Mapping[str, Sequence[Spec]], checkpoints: Checkpoints, progress: Progress) -> None:
    """Link each tensor that has a file of its own, and write the rest of each kind to one file."""
    with checkpoints.writing(progress) as (folder, checksums):
        for kind, specs in kinds.items():
            rest = []
            for spec in specs:
                if own := store.disk.own_file(spec.name):
                    name = f"{kind}-{spec.name}.safetensors"
                    link_or_copy(own[0], folder / name)
                    checksums[name] = own[1]
                else:
                    rest.append(spec)
            if rest:
                rest.sort(key=lambda spec: spec.nbytes % ALIGNMENT > 0)  # keeps the large ones aligned
                writer = TensorWriter(folder / f"{kind}.safetensors", rest)
                for spec in rest:
                    for rows in spec.tiles:
                        writer.append(store.read(spec, rows))
                sync(writer.path)
                checksums[writer.path.name] = writer.checksum
