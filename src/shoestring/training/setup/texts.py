"""Which of a run's data it learns, and which it is validated on."""

import contextlib
import logging
from collections.abc import Iterator

from shoestring.data import OnProgress
from shoestring.data.readers.files import stamp
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.sources import DataSource, find_sources, validation_sources
from shoestring.data.sampling.corpus import Texts
from shoestring.data.scan import DatasetScan
from shoestring.randomness import derive_seed
from shoestring.settings.schema import Settings

log = logging.getLogger(__name__)


@contextlib.contextmanager
def without_remarks() -> Iterator[None]:
    """For reading again files of which all has been said."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _validation_sources(sources: list[DataSource], settings: Settings) -> list[DataSource]:
    return find_sources(settings.val, "validation") if settings.val else validation_sources(sources)


def data_stamp(sources: list[DataSource], settings: Settings) -> str | None:
    """It changes with any file's name, size or time, and with how they are read. None if a server gives no ETag."""
    both = (sources, _validation_sources(sources, settings))
    stamps = [[[(path, stamp(path)) for path in source.paths] for source in each] for each in both]
    if any(version is None for each in stamps for files in each for _, (_, version) in files):
        return None
    return f"{derive_seed(stamps, settings.columns, settings.skip_bad, settings.hold_out):016x}"


def scan_data(
    sources: list[DataSource], settings: Settings, reading: ReaderOptions, progress: OnProgress
) -> tuple[DatasetScan, DatasetScan | None]:
    """The training data, and the validation data if it is apart."""
    val_sources = _validation_sources(sources, settings)
    val = DatasetScan(val_sources, reading, progress) if val_sources else None
    train = DatasetScan(sources, reading, progress)
    train.require_columns_used(*filter(None, [val]))
    if val and settings.hold_out is not None:
        log.info("Nothing is held out, as the data comes with a validation split.")
    return train, val


def split(train: DatasetScan, val: DatasetScan | None, share: float) -> Texts:
    """Without validation data, hold out that share. With a share of 0, validation is on what is learned."""
    if val:
        return Texts(train, val)
    train.hold_out(share)
    return Texts(train, None if share else train, share)
