"""A run's data, read and tokenized."""

import functools
import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoestring.data import OnProgress
from shoestring.data.chat.adapting import adapt_template
from shoestring.data.chat.examples import report_cuts
from shoestring.data.chat.template import Chat
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.sampling.corpus import Corpus, Texts, cached_bpe
from shoestring.data.sampling.dataset import DataInfo, Dataset
from shoestring.data.scan import Part
from shoestring.data.tokenizers.encoder_tokens import with_encoder_tokens
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder
from shoestring.settings.units import counted, parse_weights
from shoestring.tasks.task import Tokenization
from shoestring.training.setup.inherit import refuse_change
from shoestring.training.setup.run_setup import RunSetup
from shoestring.training.setup.texts import data_stamp, read_texts

_PROBED = 160  # samples, for the mean length of an answer
_MOST_READ_TWICE = 100_000_000  # bytes; larger data is taken to be unchanged if its files' sizes and times are
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    dataset: Dataset
    tokenizer: Tokenizer
    fingerprint: str
    stamp: str | None
    info: DataInfo
    chat_cache_key: tuple[int, ...]
    has_older_tokens: bool = False

    def as_record(self) -> dict[str, Any]:
        return {
            "data_fingerprint": self.fingerprint,
            "data_stamp": self.stamp,
            "data_parts": [corpus.part for corpus in self.dataset.corpora],
            "tokenizer_fingerprint": self.tokenizer.fingerprint,
            "tokenizer_config": self.tokenizer.config,
            "labels": self.info.labels,
            "chat_cache_key": self.chat_cache_key,
            "has_older_tokens": self.has_older_tokens,
            "validates_on_taught": self.info.validates_on_taught,
            "end_token": self.tokenizer.end,
        }


def report_training_cuts(dataset: Dataset, seq: int) -> None:
    """Of all that has been tokenized."""
    report_cuts([shard for corpus in dataset.corpora for shard in corpus.shards], seq, "training")


def _check(dataset: Dataset, setup: RunSetup) -> None:
    seq = setup.config.seq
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
    report_cuts(dataset.validation, seq, "validation")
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


def _describe(dataset: Dataset, setup: RunSetup) -> DataInfo:
    config = setup.config
    seq = setup.task.sequences_per_record * config.seq
    probed = dataset.batch(0, min(dataset.prepare(0), _PROBED), config.seed)
    return replace(
        setup.data,
        samples=dataset.prepare(0),
        longest=dataset.longest(seq),
        mean_length=dataset.mean_length(seq),
        mean_targets=len(probed.targets) / len(probed),
        shared_prefix=dataset.shared_prefix(config.batch),
        has_conversations=dataset.has_conversations,
    )


def _open_dataset(
    setup: RunSetup,
    tokenization: Tokenization,
    cache: Path,
    fingerprint: str,
    parts: list[Part],
    texts: Callable[[], Texts],
    progress: OnProgress,
) -> Dataset:
    """`texts` is called only for what the cache lacks."""
    preprocessors = {part.is_chat: setup.task.preprocessor(part, tokenization) for part in parts}
    tokenizer = tokenization.tokenizer
    if any(part.is_chat for part in parts) and tokenization.model.generates:
        tokenizer.config = Chat(tokenizer, setup.config.system).saved_config()
    elif setup.config.system:
        raise InputError("--system has no effect, as the data has no conversations.\nLeave it out.")
    corpora = [Corpus(cache, fingerprint, part, preprocessors[part.is_chat], texts, progress) for part in parts]
    dataset = Dataset(corpora, parse_weights(setup.config.mix) if setup.config.mix else None)
    _check(dataset, setup)
    return dataset


def _stamp(setup: RunSetup) -> str | None:
    is_large = setup.data.size >= _MOST_READ_TWICE
    return data_stamp(setup.sources, setup.settings) if setup.sources and is_large else None


def _read(setup: RunSetup, progress: OnProgress) -> Texts:
    if setup.sources is None:
        raise InputError(
            f"the run's data is no longer at {', '.join(setup.settings.data or ())}.\n"
            f"Say where it is now: shoestring train DATA --out {shlex.quote(str(setup.settings.out))}"
        )
    reading = replace(ReaderOptions.of(setup.settings, setup.task.records), memory_limit=setup.record_memory_limit())
    is_new_tuning = setup.settings.is_tuning and not setup.is_resumed
    return read_texts(setup.sources, setup.settings, reading, progress, is_new_tuning=is_new_tuning)


def _prepare_anew(setup: RunSetup, texts: Texts, cache: Path, progress: OnProgress) -> PreparedData:
    config = setup.config
    model = setup.model_config
    parts = texts.parts(range(len(parse_weights(config.mix))) if config.mix else [None])
    if not setup.earlier:
        model = replace(model, labels=setup.task.labels(texts.train, setup.base.config.labels if setup.base else ()))
    if (tokenizer := setup.tokenizer) is None:
        vocab = model.shape.vocab - 2 if model.is_encoder else model.shape.vocab
        tokenizer = cached_bpe(cache, texts, vocab, progress, config.tokenizer or "bpe")
        tokenizer = with_encoder_tokens(tokenizer) if model.is_encoder else tokenizer
    if any(part.is_chat for part in parts) and model.generates and not (setup.is_resumed or config.keep_template):
        adapt_template(tokenizer, has_reasoning=texts.train.stats.has_reasoning, is_head_frozen=bool(config.lora))
    tokenization = Tokenization(tokenizer, config, config.seq, model)
    dataset = _open_dataset(setup, tokenization, cache, texts.fingerprint, parts, lambda: texts, progress)
    info = replace(_describe(dataset, setup), labels=model.labels, validates_on_taught=texts.validates_on_taught)
    if config.is_tuning and not setup.is_resumed and texts.val in (None, texts.train):
        info = replace(info, hold_out=texts.share)
        _say_what_is_held_out(dataset, texts.share)
    return PreparedData(dataset, tokenizer, texts.fingerprint, _stamp(setup), info, tokenization.chat_cache_key)


class _ReadOtherwise(InputError):
    """The data does not read as it did when an earlier release began the run."""


def _prepare_again(setup: RunSetup, folder: RunFolder, cache: Path, progress: OnProgress) -> PreparedData:
    """From the run's stored tokens. The data is read to see that it is the same, and for tokens that are gone."""
    record = folder.record()
    read = functools.cache(lambda: _read(setup, progress))

    def texts() -> Texts:
        if read().fingerprint == record.data_fingerprint:
            return read()
        if record.has_older_tokens:
            raise _ReadOtherwise(
                "the run needs more tokens, and its data no longer reads as it did.\n"
                f"Go on in a new run: --model {shlex.quote(str(folder.path))} --out NEW"
            )
        raise refuse_change(folder, ["DATA or --val: the text is not what the run began with"])

    stamp = _stamp(setup)
    if setup.sources is None:
        log.info("The run's data is no longer where it was; going on with its cached tokens.")
    elif not (stamp and stamp == record.data_stamp):
        try:
            texts()
        except InputError:
            if not record.has_older_tokens:
                raise
            log.warning("The data has changed, or this release reads it otherwise. The run keeps its stored tokens.")
            stamp = None
    assert setup.tokenizer
    tokenization = Tokenization(
        setup.tokenizer, setup.config, setup.config.seq, setup.model_config, record.chat_cache_key
    )
    parts = [Part(*part) for part in record.data_parts]

    @functools.cache
    def texts_to_tokenize() -> Texts:
        if record.has_older_tokens:
            log.warning("Some of the tokens that an earlier release stored are gone, so this one reads the data.")
        return texts()

    try:
        dataset = _open_dataset(setup, tokenization, cache, record.data_fingerprint, parts, texts_to_tokenize, progress)
    except _ReadOtherwise:
        return _prepare_anew(setup, read(), cache, progress)
    info = replace(_describe(dataset, setup), validates_on_taught=record.validates_on_taught)
    return PreparedData(
        dataset, setup.tokenizer, record.data_fingerprint, stamp, info, record.chat_cache_key, record.has_older_tokens
    )


def prepare_data(setup: RunSetup, cache: Path, progress: OnProgress) -> PreparedData:
    if setup.earlier and setup.is_resumed:
        return _prepare_again(setup, setup.earlier, cache, progress)
    return _prepare_anew(setup, _read(setup, progress), cache, progress)
