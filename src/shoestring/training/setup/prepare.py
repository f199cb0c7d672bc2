"""A run's data, read and tokenized."""

import functools
import itertools
import logging
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoestring.data import OnProgress
from shoestring.data.chat.adapting import adapt_template
from shoestring.data.chat.template import Chat
from shoestring.data.facts.notes import table_kind
from shoestring.data.facts.table import Row
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.sampling.batches import Overlong
from shoestring.data.sampling.corpus import Corpus, Texts, cached_bpe
from shoestring.data.sampling.dataset import DataInfo, Dataset
from shoestring.data.scan import Part
from shoestring.data.tokenizers.encoder_tokens import with_encoder_tokens
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.export.gguf.obstacles import warn_if_no_gguf
from shoestring.runs.folder import RunFolder
from shoestring.settings.run_config import default
from shoestring.settings.schema import HELD_OUT
from shoestring.settings.units import counted, parse_weights
from shoestring.synth.replay import turns
from shoestring.synth.stored import read_generated
from shoestring.tasks.task import Tokenization
from shoestring.training.setup.inherit import refuse_change
from shoestring.training.setup.run_setup import RunSetup
from shoestring.training.setup.table import as_lessons, find_table, is_table, table_notes
from shoestring.training.setup.texts import data_stamp, scan_data, split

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
    texts: Callable[[], Texts]
    table: Callable[[], list[Row]]
    has_older_tokens: bool = False

    def some_prompts(self) -> list[str]:
        """How the data's first texts begin, to tell their language."""
        pieces = itertools.islice(self.texts().train.pieces(), _PROBED)
        return [(piece.conversation.question if piece.conversation else piece.text).strip()[:200] for piece in pieces]

    def as_record(self) -> dict[str, Any]:
        return {
            "data_fingerprint": self.fingerprint,
            "data_stamp": self.stamp,
            "data_parts": [corpus.part for corpus in self.dataset.corpora],
            "tokenizer_fingerprint": self.tokenizer.fingerprint,
            "tokenizer_config": self.tokenizer.config,
            "labels": self.info.labels,
            "chat_cache_key": self.chat_cache_key,
            "facts": self.info.facts,
            "has_older_tokens": self.has_older_tokens,
            "validates_on_taught": self.info.validates_on_taught,
            "end_token": self.tokenizer.end,
        }


def check_overlong(dataset: Dataset, setup: RunSetup) -> Overlong:
    """Refuse records that do not fit, unless the settings say what to do. Return those of the training data."""
    config = setup.config
    limit = setup.base.config.max_seq_len if setup.base else None
    found = Overlong.of(dataset.shards)
    for purpose, files in (
        ("training", dataset.shards),
        ("validation", dataset.validation if config.eval_every != 0 else []),
    ):
        cut, lost, wanted = Overlong.of(files)
        records = counted(cut + lost, f"{purpose} record")
        longer = f"The longest needs --seq {wanted} or more"
        if limit and wanted > limit:
            longer = f"The model takes {limit:,} tokens. Shorten them"
        if (cut or lost) and config.overlong == "error":
            raise InputError(
                f"{records} would not fit in {config.seq:,} tokens.\n"
                f"{longer}, or add --overlong cut or --overlong skip."
            )
        if lost and not any(file.samples for file in files):
            raise InputError(f"no {purpose} record is left within {config.seq:,} tokens.\n{longer}.")
    return found


def _check(dataset: Dataset, setup: RunSetup) -> None:
    check_overlong(dataset, setup)
    for corpus in dataset.corpora:
        if not dataset.is_used(source := corpus.part.source):
            what = "the data" if source is None else (setup.settings.data or ())[source]
            raise InputError(f"{what} has nothing to train on.\nGive more, or a smaller --hold-out.")
    if setup.config.eval_every != 0 and not any(file.tokens for file in dataset.validation):
        raise InputError(
            "the data has too few different questions to hold any out.\nGive --val, --hold-out 0 or --eval-every 0."
        )


def _say_what_is_held_out(dataset: Dataset, share: float) -> None:
    if not share:
        log.info("Nothing is held out, so the loss is of the training data. For a test: --val or --hold-out.")
    elif dataset.has_conversations:
        held = counted(sum(file.samples for file in dataset.validation), "example")
        log.info("Holding out %s to score by. To teach them too: --hold-out 0", held)
    else:
        log.info("Holding out %s of the text to score by. To teach all of it: --hold-out 0", f"{share:.0%}")


def _checked_info(dataset: Dataset, setup: RunSetup, tokenizer: Tokenizer, *, has_lessons: bool) -> DataInfo:
    _check(dataset, setup)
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
        prompt_overhead=len(Chat(tokenizer).prompt(turns("a"))) if config.replay or has_lessons else 0,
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
    return Dataset(corpora, parse_weights(setup.config.mix) if setup.config.mix else None)


def _longer_seq(dataset: Dataset, setup: RunSetup) -> int | None:
    """The `--seq` to try next, if it was left to the run and some records need more."""
    if setup.settings.seq or not setup.base or setup.task.overlong != "error":
        return None
    if dataset.has_conversations and not (setup.settings.steps or setup.settings.tokens or setup.settings.time):
        dataset.prepare(math.inf)  # the run will take all of it
    seq = setup.config.seq
    wanted = Overlong.of([*dataset.shards, *dataset.validation]).wanted
    # A conversation is tokenized only until it passes --seq, so it may need still more.
    longer = min(max(wanted, 3 * seq // 2), setup.base.config.max_seq_len)
    return longer if wanted > seq and longer > seq else None


def _stamp(setup: RunSetup) -> str | None:
    is_large = setup.data.size >= _MOST_READ_TWICE
    return data_stamp(setup.sources, setup.settings) if setup.sources and is_large else None


def _read(setup: RunSetup, progress: OnProgress) -> tuple[Texts, list[Row]]:
    """Also return its rows, if it is a table of facts. A fine-tune learns all of a table, or of little data."""
    if setup.sources is None:
        raise InputError(
            f"the run's data is no longer at {', '.join(setup.settings.data or ())}.\n"
            f"Say where it is now: shoestring train DATA --out {shlex.quote(str(setup.settings.out))}"
        )
    reading = replace(ReaderOptions.of(setup.settings, setup.task.records), memory_limit=setup.record_memory_limit())
    train, val = scan_data(setup.sources, setup.settings, reading, progress)
    if setup.is_resumed or not setup.settings.is_tuning:
        return split(train, val, default(setup.settings.hold_out, HELD_OUT)), []
    train.hold_out(0.0 if val else setup.settings.hold_out or 0.0)
    table = find_table(setup, train)
    return split(
        train, val, default(setup.settings.hold_out, 0.0 if table else setup.task.hold_out_share(train))
    ), table


def _prepare_anew(setup: RunSetup, texts: Texts, table: list[Row], cache: Path, progress: OnProgress) -> PreparedData:
    traits = setup.task.traits(texts.train, setup.settings, setup.base.config if setup.base else setup.model_config)
    setup = replace(setup, data=replace(setup.data, traits=traits))
    config = setup.config
    model = setup.model_config
    parts = texts.parts(range(len(parse_weights(config.mix))) if config.mix else [None])
    if not setup.earlier:
        known = setup.base.config.labels if setup.base and setup.base.config.head in setup.task.heads else ()
        model = replace(model, labels=setup.task.labels(texts.train, known, model.head))
    if (tokenizer := setup.tokenizer) is None:
        vocab = model.shape.vocab - 2 if model.is_encoder else model.shape.vocab
        tokenizer = cached_bpe(cache, texts, vocab, progress, config.tokenizer or "bpe")
        tokenizer = with_encoder_tokens(tokenizer) if model.is_encoder else tokenizer
    if any(part.is_chat for part in parts) and model.generates and not (setup.is_resumed or config.keep_template):
        adapt_template(tokenizer, has_reasoning=texts.train.stats.has_reasoning, is_head_frozen=bool(config.lora))
    if setup.base and not setup.earlier:
        warn_if_no_gguf(model, tokenizer)
    while True:
        tokenization = Tokenization(tokenizer, setup.config, setup.config.seq, model)
        dataset = _open_dataset(setup, tokenization, cache, texts.fingerprint, parts, lambda: texts, progress)
        if (seq := _longer_seq(dataset, setup)) is None:
            break
        setup = replace(setup, data=replace(setup.data, seq=seq))
    info = _checked_info(dataset, setup, tokenizer, has_lessons=bool(table))
    info = replace(info, labels=model.labels, validates_on_taught=texts.validates_on_taught)
    info = replace(info, is_table=bool(table) or (setup.settings.augment == 0 and is_table(texts.train)))
    if table:
        info = as_lessons(info, table, tokenizer, model.max_seq_len)
        info = replace(info, table_kind=table_kind(table_notes(setup, table)))
        dataset.epoch_size = info.samples
    if config.is_tuning and not setup.is_resumed and texts.val in (None, texts.train):
        info = replace(info, hold_out=texts.share)
        if texts.share or not table:  # a table is tested in other wordings
            _say_what_is_held_out(dataset, texts.share)
    return PreparedData(
        dataset,
        tokenizer,
        texts.fingerprint,
        _stamp(setup),
        info,
        tokenization.chat_cache_key,
        lambda: texts,
        lambda: table,
    )


class _ReadOtherwise(InputError):
    """The data does not read as it did when an earlier release began the run."""


def _prepare_again(setup: RunSetup, folder: RunFolder, cache: Path, progress: OnProgress) -> PreparedData:
    """From the run's stored tokens. The data is read to see that it is the same, and for tokens that are gone."""
    record = folder.record()
    read = functools.cache(lambda: _read(setup, progress)[0])

    def texts() -> Texts:
        if read().fingerprint == record.data_fingerprint:
            return read()
        if record.has_older_tokens:
            raise _ReadOtherwise(
                "the run needs more tokens, and its data no longer reads as it did.\n"
                f"Go on in a new run: --model {shlex.quote(str(folder.path))} --out NEW"
            )
        raise refuse_change(folder, ["DATA or --val: the text is not what the run began with"], is_of_the_data=True)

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
        return _prepare_anew(setup, read(), [], cache, progress)
    info = _checked_info(dataset, setup, setup.tokenizer, has_lessons=bool(record.facts))
    info = replace(info, validates_on_taught=record.validates_on_taught)

    @functools.cache
    def table() -> list[Row]:
        generated = read_generated(folder)
        return generated.table if generated else find_table(setup, texts().train)

    if record.facts:
        info = as_lessons(info, table(), setup.tokenizer, setup.model_config.max_seq_len)
        dataset.epoch_size = info.samples
    return PreparedData(
        dataset,
        setup.tokenizer,
        record.data_fingerprint,
        stamp,
        info,
        record.chat_cache_key,
        texts,
        table,
        record.has_older_tokens,
    )


def prepare_data(setup: RunSetup, cache: Path, progress: OnProgress) -> PreparedData:
    if setup.earlier and setup.is_resumed:
        return _prepare_again(setup, setup.earlier, cache, progress)
    return _prepare_anew(setup, *_read(setup, progress), cache, progress)
