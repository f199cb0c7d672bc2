"""Labelling texts with a classifier."""

import itertools
import logging
from collections.abc import Iterable, Iterator

from shoestring.data.readers.files import LONGEST_RECORD
from shoestring.data.readers.records import Conversation
from shoestring.data.scan import DatasetScan
from shoestring.errors import InputError
from shoestring.inference.loading import LoadedModel
from shoestring.settings.units import counted
from shoestring.tasks import default_task
from shoestring.tasks.evaluation import Prediction
from shoestring.tasks.task import Tokenization

_AT_ONCE = 64  # texts
log = logging.getLogger(__name__)


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split("\n")
        yield from whole
        if len(rest) > LONGEST_RECORD:
            raise InputError(f"a line has over {LONGEST_RECORD:,} characters.\nGive one text a line.")
    yield rest


def texts_of(scan: DatasetScan) -> Iterator[str]:
    """Each record's text, and each line of a plain file that is not blank."""
    for document in scan.documents():
        if isinstance(document, Conversation):
            raise InputError(f"{document.place} is a conversation.\nName the text to label: --columns text=NAME.")
        yield from [document] if isinstance(document, str) else filter(str.strip, _lines(document))


def classify(loaded: LoadedModel, texts: Iterable[str]) -> Iterator[Prediction]:
    config = loaded.saved.config
    task = default_task(config.head)
    tokenization = Tokenization(loaded.saved.tokenizer, loaded.settings, loaded.seq, config)
    remaining = iter(texts)
    cut = 0
    while group := list(itertools.islice(remaining, _AT_ONCE)):
        with loaded.running() as runner:
            predictions = task.predict(runner, tokenization, group)
        cut += sum(is_cut for _, is_cut in predictions)
        yield from (prediction for prediction, _ in predictions)
    if cut:
        log.warning("%s judged by the first %d tokens alone.", counted(cut, "long text"), loaded.seq)
