"""A run's data, read and tokenized."""

import functools
import itertools
import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoestring.data.chat.adapting import adapt_template
from shoestring.data.chat.format_2 import Format2Chat
from shoestring.data.chat.template import Chat
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import MOST_LABELS, BadRecord
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.codecs import Task, report_all_cuts, require_labels
from shoestring.data.sampling.corpus import Corpus, Texts, cached_bpe
from shoestring.data.sampling.dataset import Dataset
from shoestring.data.sampling.masking import with_encoder_tokens
from shoestring.data.scan import Part
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.runs.folder import RunFolder
from shoestring.settings.units import counted, parse_weights
from shoestring.training.observer import Observer
from shoestring.training.setup.inherit import refuse_change
from shoestring.training.setup.run_setup import RunSetup
from shoestring.training.setup.texts import data_stamp, read_texts, without_remarks

_COMPARED = 200  # conversations
_MOST_READ_TWICE = 100_000_000  # bytes; larger data is taken to be unchanged if its files' sizes and times are
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    tokenizer: Tokenizer
    fingerprint: str
    stamp: str | None
    labels: tuple[str, ...]
    hold_out: float | None  # the setting, which the size of a fine-tune's data decides
    validates_on_taught: bool

    def as_record(self) -> dict[str, Any]:
        return {
            "data_fingerprint": self.fingerprint,
            "data_stamp": self.stamp,
            "data_parts": [corpus.part for corpus in self.dataset.corpora],
            "tokenizer_fingerprint": self.tokenizer.fingerprint,
            "tokenizer_config": self.tokenizer.config,
            "labels": self.labels,
            "validates_on_taught": self.validates_on_taught,
            "end_token": self.tokenizer.end,
        }


def report_training_cuts(dataset: Dataset, seq: int) -> None:
    """Of all that has been tokenized."""
    report_all_cuts([shard for corpus in dataset.corpora for shard in corpus.shards], seq, "training")


def _check(dataset: Dataset, setup: RunSetup) -> None:
    seq = setup.recipe.seq
    settings = setup.settings
    if not any(corpus.shards[0].samples for corpus in dataset.corpora):
        report_training_cuts(dataset, seq)
    for corpus in dataset.corpora:
        first = corpus.shards[0]
        source = corpus.part.source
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
            "the data has too few different questions to hold any out.\nGive --val, --hold-out 0 or --eval-every 0."
        )


def _say_what_is_held_out(dataset: Dataset, share: float) -> None:
    if not share:
        log.info("Nothing is held out, so the scores are of taught examples. For unseen ones: --val or --hold-out.")
    elif dataset.has_conversations:
        held = counted(sum(file.samples for file in dataset.validation), "example")
        log.info("Holding out %s to score by. To teach them too: --hold-out 0", held)


def _labels(texts: Texts, setup: RunSetup) -> tuple[str, ...]:
    """A classifier that is fine-tuned keeps its own, unless the data has others."""
    found = texts.train.stats.labels
    own = setup.base.config.labels if setup.base else ()
    require_labels(not found or texts.train.size(Part()))
    if found <= set(own):
        return own
    if not 1 < len(found) <= MOST_LABELS:
        count = f"over {MOST_LABELS:,} labels" if len(found) > 1 else f"only the label {min(found)!r}"
        raise InputError(f"the data has {count}.\nCheck which column has them, and name it: --columns text=A,label=B.")
    labels = tuple(sorted(found, key=lambda label: (len(label) * label.isdecimal(), label)))
    log.info("The data has %d labels: %s%s", len(labels), ", ".join(labels[:8]), ", ..." if labels[8:] else ".")
    return labels


@without_remarks()
def _is_read_otherwise_now(texts: Texts, setup: RunSetup, reading: ReaderOptions, tokenizer: Tokenizer) -> bool:
    """Whether a new run on an older run's data would get other tokens, as far as its first conversations show."""
    settings = setup.settings
    try:
        now = read_texts(
            find_sources(settings.data or ()), settings, replace(reading, run_format=formats.RUN), lambda *_: None
        )
        if now.fingerprint != texts.fingerprint:
            return True
        pieces = itertools.islice(texts.train.pieces(Part(is_chat=True)), _COMPARED)
        conversations = [piece.conversation for piece in pieces if piece.conversation and not setup.config.labels]
        if not conversations:
            return False
        chats = [kind(tokenizer, settings.system) for kind in (Format2Chat, Chat)]
        then, today = ([list(chat.examples(each, setup.recipe.seq)) for each in conversations] for chat in chats)
    except (InputError, BadRecord):
        return True
    else:
        return then != today


def prepare_data(setup: RunSetup, started: RunFolder | None, cache: Path, observer: Observer) -> Prepared:
    """`started` is the run, if it is being continued."""
    settings = setup.settings
    seq = setup.recipe.seq
    record = started.record() if started else None
    recipe = setup.recipe
    reading = ReaderOptions.of(settings, labelled=recipe.objective == "classify")
    reading = replace(
        reading, run_format=record.format if record else formats.RUN, memory_limit=setup.record_memory_limit()
    )

    is_new_tuning = recipe.is_tuning and not started

    @functools.cache
    def texts() -> Texts:
        if setup.sources is None:
            raise InputError(
                f"the run's data is no longer at {', '.join(settings.data or ())}.\n"
                f"Say where it is now: shoestring train DATA --out {shlex.quote(str(settings.out))}"
            )
        found = read_texts(setup.sources, settings, reading, observer.progress, is_new_tuning=is_new_tuning)
        if started and record and found.fingerprint != record.data_fingerprint:
            raise refuse_change(started, ["DATA or --val: the text is not what the run began with"])
        return found

    is_large = setup.data_bytes >= _MOST_READ_TWICE
    stamp = data_stamp(setup.sources, settings, reading) if setup.sources and is_large else None
    if setup.sources is None:
        log.info("The run's data is no longer where it was; going on with its cached tokens.")
    elif not (record and stamp and stamp == record.data_stamp):
        texts()  # which refuses other text than the run began with
    mix = parse_weights(settings.mix) if settings.mix else None
    if record:
        fingerprint = record.data_fingerprint
        parts = [Part(*part) for part in record.data_parts]
    else:
        fingerprint = texts().fingerprint
        parts = texts().parts(range(len(mix)) if mix else [None])
    labels = setup.config.labels if setup.earlier or not setup.config.labels else _labels(texts(), setup)
    if (tokenizer := setup.tokenizer) is None:
        vocab = recipe.shape.vocab - 2 if setup.config.add_special_tokens else recipe.shape.vocab
        tokenizer = cached_bpe(cache, texts(), vocab, observer.progress, settings.tokenizer or "bpe")
        tokenizer = with_encoder_tokens(tokenizer) if setup.config.add_special_tokens else tokenizer
    task = Task(recipe.objective, setup.config.add_special_tokens, labels, seq, reading.run_format, recipe.feedback)
    has_chats = any(part.is_chat for part in parts)
    if has_chats and not labels and not started and not settings.keep_template:
        adapt_template(tokenizer, has_reasoning=texts().train.stats.has_reasoning, is_head_frozen=bool(recipe.lora))
    is_comparable = reading.run_format == 2 and setup.sources and not is_large
    if is_comparable and _is_read_otherwise_now(texts(), setup, reading, tokenizer):
        log.warning(
            "This run goes on with the tokens that it began with. A new run would read its data differently, and "
            "better: `shoestring data --show 3` shows how."
        )
    codecs = {part.is_chat: task.codec(part, tokenizer, settings.system, skip_bad=reading.skip_bad) for part in parts}
    if has_chats and not labels:
        tokenizer.config = Chat(tokenizer, settings.system).saved_config()
    elif settings.system:
        raise InputError("--system has no effect, as the data has no conversations.\nLeave it out.")
    dataset = Dataset(
        [Corpus(cache, fingerprint, part, codecs[part.is_chat], texts, observer.progress) for part in parts], mix
    )
    _check(dataset, setup)
    if record:
        return Prepared(dataset, tokenizer, fingerprint, stamp, labels, settings.hold_out, record.validates_on_taught)
    hold_out = settings.hold_out
    if is_new_tuning and texts().val in (None, texts().train):
        hold_out = texts().share
        _say_what_is_held_out(dataset, hold_out)
    return Prepared(dataset, tokenizer, fingerprint, stamp, labels, hold_out, texts().validates_on_taught)
