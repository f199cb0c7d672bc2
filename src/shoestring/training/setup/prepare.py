"""A run's data, read and tokenized."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoestring.data.chat.template import Chat
from shoestring.data.readers.reading import Reading
from shoestring.data.readers.records import MOST_LABELS
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.codecs import Task, report_all_cuts, require_labels
from shoestring.data.sampling.corpus import Corpus, Texts, cached_bpe
from shoestring.data.sampling.dataset import Dataset
from shoestring.data.sampling.masking import with_encoder_tokens
from shoestring.data.survey import Part, Survey
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder
from shoestring.settings.units import counted, parse_weights
from shoestring.training.observer import Observer
from shoestring.training.setup.inherit import refuse_change
from shoestring.training.setup.run_setup import RunSetup

_FEW = 500  # examples; among so few, each one that is held out is missed
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    tokenizer: Tokenizer
    fingerprint: str
    labels: tuple[str, ...]

    def as_record(self) -> dict[str, Any]:
        return {
            "data_fingerprint": self.fingerprint,
            "data_parts": [corpus.part for corpus in self.dataset.corpora],
            "tokenizer_fingerprint": self.tokenizer.fingerprint,
            "tokenizer_config": self.tokenizer.config,
            "labels": self.labels,
            "end_token": self.tokenizer.end,
        }


def report_training_cuts(dataset: Dataset, seq: int) -> None:
    """Of all that has been tokenized."""
    report_all_cuts([shard for corpus in dataset.corpora for shard in corpus.shards], seq, "training")


def _check(dataset: Dataset, setup: RunSetup) -> None:
    seq, settings = setup.recipe.seq, setup.settings
    if not any(corpus.shards[0].samples for corpus in dataset.corpora):
        report_training_cuts(dataset, seq)
    for corpus in dataset.corpora:
        first, source = corpus.shards[0], corpus.part.source
        if not first.samples and (first.tokens or not dataset.is_used(source)):
            what = "the data" if source is None else (settings.data or ())[source]
            cause = (
                f"{what} gives {counted(first.tokens, 'token')} of text to train on, and one sequence takes {seq + 1}"
            )
            if not dataset.is_used(source):
                raise InputError(f"{cause}.\nGive more text, or a smaller --seq.")
            log.warning("Only the conversations are used: %s.", cause)
    if settings.eval_every == 0:
        return
    report_all_cuts(dataset.validation, seq, "validation")
    if not any(file.tokens for file in dataset.validation):
        raise InputError(
            "the data has too few different questions to hold any out.\n"
            "Give --val, which may be the same file, or --eval-every 0."
        )
    held, kept = sum(file.samples for file in dataset.validation), dataset.prepare(0)
    if dataset.has_conversations and not settings.val and kept < _FEW:
        log.info(
            "%d of the %d examples are held out, and not learned. To learn all, give the data as --val too.",
            held,
            held + kept,
        )


def _labels(texts: Texts, setup: RunSetup) -> tuple[str, ...]:
    """A classifier that is fine-tuned keeps its own, unless the data has others."""
    found, own = texts.train.tally.labels, setup.base.config.labels if setup.base else ()
    require_labels(not found or texts.train.size(Part()))
    if found <= set(own):
        return own
    if not 1 < len(found) <= MOST_LABELS:
        count = f"over {MOST_LABELS:,} labels" if len(found) > 1 else f"only the label {min(found)!r}"
        raise InputError(f"the data has {count}.\nCheck which column has them, and name it: --columns text=A,label=B.")
    labels = tuple(sorted(found, key=lambda label: (len(label) * label.isdecimal(), label)))
    log.info("The data has %d labels: %s%s", len(labels), ", ".join(labels[:8]), ", ..." if labels[8:] else ".")
    return labels


def prepare_data(setup: RunSetup, started: RunFolder | None, cache: Path, observer: Observer) -> Prepared:
    """`started` is the run, if it is being continued."""
    settings, seq, record = setup.settings, setup.recipe.seq, started.record() if started else {}
    recipe, is_old = setup.recipe, record.get("format") == 1
    reading = replace(Reading.of(settings, labelled=recipe.objective == "classify"), text_only=is_old)

    @functools.cache
    def texts() -> Texts:
        if setup.sources is None:
            raise InputError(
                f"the run's data is no longer at {', '.join(settings.data or ())}.\n"
                f"Say where it is now: shoestring train DATA --out {settings.out}"
            )
        survey = functools.partial(Survey, reading=reading, progress=observer.progress)
        val = survey(find_sources(settings.val, ignoring=not is_old), hold_out=False) if settings.val else None
        train = survey(setup.sources, hold_out=val is None)
        train.require_columns_used(*filter(None, [val]))
        return Texts(train, val)

    if setup.sources is None:
        log.info("The run's data is no longer where it was; going on with its cached tokens.")
    elif started and texts().fingerprint != record["data_fingerprint"]:
        raise refuse_change(started, ["DATA or --val: the text is not what the run began with"])
    mix = parse_weights(settings.mix) if settings.mix else None
    if started:
        fingerprint, parts = record["data_fingerprint"], [Part(*part) for part in record.get("data_parts", [()])]
    else:
        fingerprint, parts = texts().fingerprint, texts().parts(range(len(mix)) if mix else [None])
    labels = setup.config.labels if setup.earlier or not setup.config.labels else _labels(texts(), setup)
    if (tokenizer := setup.tokenizer) is None:
        vocab = recipe.shape.vocab - 2 * recipe.is_encoder
        tokenizer = cached_bpe(cache, texts(), vocab, observer.progress, settings.tokenizer or "bpe")
        tokenizer = with_encoder_tokens(tokenizer) if recipe.is_encoder else tokenizer
    task, has_chats = Task(recipe.objective, recipe.is_encoder, labels, seq), any(part.is_chat for part in parts)
    codecs = {part.is_chat: task.codec(part, tokenizer, settings.system, skip_bad=reading.skip_bad) for part in parts}
    if has_chats and not labels:
        tokenizer.config = Chat(tokenizer, settings.system).saved_config()
    elif settings.system:
        raise InputError("--system has no effect, as the data has no conversations.\nLeave it out.")
    dataset = Dataset(
        [Corpus(cache, fingerprint, part, codecs[part.is_chat], texts, observer.progress) for part in parts], mix
    )
    _check(dataset, setup)
    return Prepared(dataset, tokenizer, fingerprint, labels)
