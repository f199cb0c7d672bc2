"""Users' files as samples for a saved model to score."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from shoestring.data import OnProgress
from shoestring.data.readers.options import ReaderOptions, RecordKind
from shoestring.data.readers.sources import find_sources
from shoestring.data.readers.splits import Split
from shoestring.data.sampling.batches import Samples
from shoestring.data.sampling.token_files import write_token_files
from shoestring.data.scan import DatasetScan, Part
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.models.config import ModelConfig
from shoestring.settings.schema import Settings
from shoestring.system.temporary import temporary_folder
from shoestring.tasks.task import Task, Tokenization


def scan_dataset(
    settings: Settings, columns: str | None, progress: OnProgress, kind: RecordKind, *, split: Split = "test"
) -> DatasetScan:
    """`columns` are those given, or those that the model was trained with."""
    reading = ReaderOptions.of(settings.changed(columns=columns), kind)
    if kind not in ("labelled", "queries", "tagged"):
        reading = replace(reading, columns=tuple(pair for pair in reading.columns if pair[0] != "label"))
    scan = DatasetScan(find_sources(settings.data or (), split=split), reading, progress)
    if settings.columns:
        scan.require_columns_used()
    return scan


@contextlib.contextmanager
def tokenized(
    scan: DatasetScan,
    task: Task,
    settings: Settings,
    config: ModelConfig,
    tokenizer: Tokenizer,
    seq: int,
    record_seq: int | None = None,
) -> Iterator[list[Samples]]:
    """The text and the conversations, each in a temporary file of tokens. The latter may be `record_seq` long."""
    with temporary_folder() as folder:
        files = []
        for part in (Part(False), Part(True)):
            if not scan.size(part):
                continue
            name = "chat" if part.is_chat else "text"
            length = (record_seq or seq) if part.is_chat else seq
            preprocessor = task.preprocessor(part, Tokenization(tokenizer, settings, length, config))
            write_token_files(folder, [name], ((name, piece) for piece in scan.pieces(part)), preprocessor)
            files.append(preprocessor.open(folder / name))
        if not any(file.tokens or file.overlong.lost for file in files):
            raise InputError("every record was left out, so there is nothing to evaluate.\nGive other data.")
        yield files
