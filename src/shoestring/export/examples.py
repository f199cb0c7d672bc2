"""The examples on which an export is compared with its run: some of the run's data, with the run's own answers."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from shoestring.data.chat.template import Chat
from shoestring.data.sampling.batches import IGNORED, Batch, Sample, Samples
from shoestring.data.sampling.corpus import stored_samples
from shoestring.data.scan import Part
from shoestring.errors import InputError
from shoestring.inference.generator import MOST_SLOTS, Request, shared_prefix
from shoestring.inference.loading import LoadedModel
from shoestring.inference.model import WORTH_PACKING
from shoestring.inference.samples import scan_dataset, tokenized
from shoestring.inference.sampling import Sampling
from shoestring.models.saved import ModelFiles
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.tasks import task_named
from shoestring.tasks.task import Tokenization

_WORK = 2e12  # parameters times tokens in one pass, as far as the next two allow
_FEWEST_TOKENS = 2048
_MOST_TOKENS = 8192
_FEWEST_EXAMPLES = 4  # however long they are
_TEXT_TOKENS = 512  # of a window of running text
_ANSWER_SHARE = 32  # an answer is compared up to this part of the tokens, which bounds the passes that write it
_SPARE_ANSWER_TOKENS = 16  # beyond the length of the data's own answer


def _spread(files: Iterable[Samples], tokens: int) -> list[Sample]:
    """Several times that many tokens from all over the files, each sample once, in a seeded order."""
    found = (each for file in files if file.tokens for each in file.spread(min(1.0, 4 * tokens / file.tokens)))
    samples = list({each.ids_S.tobytes(): each for each in found}.values())
    random.Random(0).shuffle(samples)
    return samples


def _samples(run: ModelFiles, tokens: int) -> list[Sample]:
    """From the tokens that the run stored, or from its data if those are gone."""
    folder = RunFolder(Path(run.name))
    record = folder.record()
    config = folder.config()
    task = task_named(config.objective)
    tokenization = Tokenization(run.tokenizer, config, config.seq, run.config, record.chat_cache_key)
    cache = Path(config.cache).expanduser() if config.cache else folder.cache
    files = []
    for part in (Part(*fields) for fields in record.data_parts):
        files += stored_samples(cache, record.data_fingerprint, part, task.preprocessor(part, tokenization))
    if files:
        return _spread(files, tokens)
    scan = scan_dataset(config, config.columns, lambda *_: None, task.records, split="train")
    with tokenized(scan, task, config, run.config, run.tokenizer, config.seq) as files:
        return _spread(files, tokens)


def _first_within(sizes: Iterable[int], tokens: int) -> int:
    """How many of these fit."""
    return max(_FEWEST_EXAMPLES, int((np.cumsum(list(sizes)) <= tokens).sum()))


def _last_question(sample: Sample, max_tokens: int) -> tuple[tuple[int, ...], int]:
    """The prompt of its last answer, and how many tokens to allow for that. A prompt alone has no targets."""
    starts = np.flatnonzero(np.diff((sample.targets_S != IGNORED).astype(int)) > 0) + 1
    if not len(starts):
        return tuple(sample.ids_S.tolist()), max_tokens // 2
    prompt = sample.ids_S[: starts[-1] + 1].tolist()
    return tuple(prompt), min(max_tokens, len(sample.ids_S) - len(prompt) + _SPARE_ANSWER_TOKENS)


def _answered(run: ModelFiles, conversations: list[Sample], tokens: int, settings: Settings) -> list[Sample]:
    """With the run's greedy answers as their targets."""
    stop_ids = Chat(run.tokenizer).stop_ids
    questions = dict(_last_question(each, tokens // _ANSWER_SHARE) for each in conversations)
    requests = [Request(list(ids), Sampling(temperature=0, max_tokens=n), stop_ids) for ids, n in questions.items()]
    shared = len(shared_prefix(each.prompt for each in requests))
    lengths = [len(each.prompt) + each.sampling.max_tokens for each in requests]
    count = _first_within((length - shared for length in lengths), tokens)
    count = min(count, len(requests))
    seq = min(run.config.max_seq_len, max(lengths[:count]))
    samples = []
    with LoadedModel(run, settings.changed(seq=seq), packs_from=WORTH_PACKING, slots=min(count, MOST_SLOTS)) as loaded:
        for answer in sorted(loaded.generate(requests[:count]), key=lambda answer: answer.index):
            prompt = answer.request.prompt
            stop = [] if answer.stop_id is None else [answer.stop_id]
            samples.append(Sample.of(np.array([*prompt, *answer.ids, *stop])))
            samples[-1].targets_S[: len(prompt) - 1] = IGNORED
    return samples


def examples_of(run: ModelFiles, settings: Settings) -> tuple[Literal["answers", "labels", "tokens"], list[Sample]]:
    """What is compared, and samples that are supervised where it is."""
    config = run.config
    tokens = int(min(_MOST_TOKENS, max(_FEWEST_TOKENS, _WORK / config.shape.params)))
    samples = _samples(run, tokens)
    if config.generates:
        if conversations := [each for each in samples if each.targets_S[0] == IGNORED]:
            return "answers", _answered(run, conversations, tokens, settings)
        samples = [Sample(each.ids_S[:_TEXT_TOKENS], each.targets_S[:_TEXT_TOKENS]) for each in samples]
    samples = [each for each in samples if len(Batch([each]).targets)]
    if not samples:
        raise InputError("the run's data has nothing to predict.")
    return "labels" if config.labels else "tokens", samples[: _first_within((len(s.ids_S) for s in samples), tokens)]
