"""Labelling texts with a classifier."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shoestring.data.readers.files import LONGEST_RECORD
from shoestring.data.readers.records import Conversation
from shoestring.data.sampling.batches import Batch
from shoestring.data.sampling.labels import Framing
from shoestring.data.scan import DatasetScan
from shoestring.errors import InputError
from shoestring.inference.loading import LoadedModel
from shoestring.settings.units import counted

_AT_ONCE = 64  # texts
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    text: str
    label: str
    confidence: float  # the model's probability of that label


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
    tokenizer = loaded.saved.tokenizer
    labels = loaded.saved.config.labels
    framing = Framing(tokenizer, loaded.seq, add_special_tokens=loaded.saved.config.add_special_tokens)
    remaining = iter(texts)
    cut = 0
    while group := list(itertools.islice(remaining, _AT_ONCE)):
        # No token is that long, and tokenizing takes some hundred bytes a character.
        ids = tokenizer.encode_all([text[: 64 * (framing.max_text_tokens + 1)] for text in group])
        cut += sum(len(each) > framing.max_text_tokens for each in ids)
        with loaded.running() as runner:
            chances, numbers = runner.logits(Batch(framing.sample(each, 0) for each in ids)).softmax(1).max(1)
        yield from map(Prediction, group, (labels[number] for number in numbers.tolist()), chances.tolist())
    if cut:
        log.warning("%s judged by the first %d tokens alone.", counted(cut, "long text"), framing.max_text_tokens)
