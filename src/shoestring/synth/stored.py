"""generated.safetensors: all that was written for a run. docs/reference/run-folder.md describes its layout."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from shoestring.data.facts.notes import Note
from shoestring.data.facts.table import Row
from shoestring.data.sampling.batches import DATA, IGNORED, REPLAY, Batch, Sample, shuffled
from shoestring.runs import formats
from shoestring.runs.folder import RunFolder
from shoestring.system.files import write_bytes
from shoestring.system.uncached import checksum

FILE = "generated.safetensors"
_TOP = ("top_ids", "top_log_probs")


@dataclass(frozen=True)
class SampleArrays:
    """Samples end to end, in a few arrays."""

    source: str
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, source: str, samples: Sequence[Sample]) -> Self:
        sizes = [(len(sample.ids_S), int((sample.targets_S != IGNORED).sum())) for sample in samples]
        arrays = {"ends": np.cumsum([(0, 0), *sizes], axis=0)}  # in the tokens, and in the supervised tokens
        if samples:
            arrays["tokens"] = np.concatenate([np.stack(sample[:2], axis=1) for sample in samples]).astype(np.int32)
            arrays |= {name: np.concatenate([each.extras[name] for each in samples]) for name in samples[0].extras}
        return cls(source, arrays)

    def __len__(self) -> int:
        return len(self.arrays["ends"]) - 1

    def __getitem__(self, index: int) -> Sample:
        tokens, supervised = (slice(*ends) for ends in self.arrays["ends"][index : index + 2].T)
        ids_S, targets_S = self.arrays["tokens"][tokens].T.astype(np.int64, order="C")
        extras = {name: self.arrays[name][supervised] for name in _TOP if name in self.arrays}
        return Sample(ids_S, targets_S, self.source, extras)


@dataclass(frozen=True)
class GeneratedData:
    lessons: SampleArrays  # of a table of facts, in the order in which they are taught
    replay: SampleArrays
    table: list[Row]
    unseen: list[Row]  # wordings that are never trained on, with their answers
    notes: dict[str, Note] = field(default_factory=dict)  # on the table's questions

    def replayed(self, step: int, count: int, seed: int) -> Batch:
        size = len(self.replay)
        places = (divmod(place, size) for place in range((step - 1) * count, step * count)) if size else ()
        return Batch(self.replay[shuffled(index, size, seed, epoch, 0)[0]] for epoch, index in places)

    def write(self, path: Path) -> None:
        tensors = {
            f"{each.source}.{name}": x for each in (self.lessons, self.replay) for name, x in each.arrays.items()
        }
        texts = json.dumps(
            {"format": formats.GENERATED, "table": self.table, "unseen": self.unseen, "notes": self.notes}
        )
        write_bytes(path, safetensors.numpy.save(tensors | {"texts": np.frombuffer(texts.encode(), np.uint8)}))

    @classmethod
    def read(cls, path: Path) -> Self:
        tensors = safetensors.numpy.load(path.read_bytes())
        texts = json.loads(tensors.pop("texts").tobytes())
        formats.require_known(texts["format"], formats.GENERATED, path)
        lessons, replay = (
            SampleArrays(source, {name.partition(".")[2]: x for name, x in tensors.items() if name.startswith(source)})
            for source in (DATA, REPLAY)
        )
        table, unseen = ([(question, answer) for question, answer in texts[name]] for name in ("table", "unseen"))
        notes = {question: Note(*note) for question, note in texts.get("notes", {}).items()}
        return cls(lessons, replay, table, unseen, notes)


NOTHING = GeneratedData(SampleArrays.of(DATA, []), SampleArrays.of(REPLAY, []), [], [])


def read_generated(folder: RunFolder) -> GeneratedData | None:
    """None if the run has none yet, or if its file is gone or damaged."""
    path = folder.path / FILE
    expected = folder.record().generated_checksum
    return GeneratedData.read(path) if expected and path.is_file() and checksum(path) == expected else None
