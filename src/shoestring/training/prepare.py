"""A run's data, read and tokenized."""

import functools
import logging
from pathlib import Path

from shoestring.data.corpus import Corpus, Texts, cached_bpe
from shoestring.data.sources import find_sources
from shoestring.data.survey import Survey
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder
from shoestring.settings.units import counted
from shoestring.training.draft import Draft
from shoestring.training.inherit import refuse_change
from shoestring.training.observer import Observer

log = logging.getLogger(__name__)


def open_corpus(draft: Draft, folder: RunFolder, observer: Observer) -> Corpus:
    settings, known = draft.settings, folder.record().get("data_fingerprint") if folder.has_started else None
    cache = Path(settings.cache).expanduser() if settings.cache else folder.cache

    @functools.cache
    def texts() -> Texts:
        if draft.sources is None:
            raise InputError(
                f"the run's data is no longer at {', '.join(settings.data or ())}.\n"
                f"Say where it is now: shoestring train DATA --out {folder.path}"
            )
        val = Survey(find_sources(settings.val), hold_out=False, progress=observer.progress) if settings.val else None
        return Texts(Survey(draft.sources, hold_out=val is None, progress=observer.progress), val)

    if draft.sources is None:
        log.info("The run's data is no longer where it was; going on with its cached tokens.")
    elif known and texts().fingerprint != known:
        raise refuse_change(folder, ["DATA or --val: the text is not what the run began with"])
    tokenizer = draft.tokenizer or cached_bpe(cache, texts(), draft.recipe.shape.vocab, observer.progress)
    corpus = Corpus(cache, known or texts().fingerprint, tokenizer, texts, observer.progress)
    if (count := corpus.shards[0].count) <= draft.recipe.seq:
        raise InputError(
            f"the data gives {counted(count, 'token')} to train on, and one sequence takes {draft.recipe.seq + 1}.\n"
            "Give more text, or a smaller --seq."
        )
    return corpus
