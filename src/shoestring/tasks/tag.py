"""Finding entities. The first piece of each word gets a tag, and a long text is read in windows that overlap.

In the token cache each window is an example, and a text's first window also holds its record.
"""

from __future__ import annotations

import difflib
import itertools
import logging
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shoestring.data.entities import (
    OUTSIDE,
    UNSPACED,
    Bounds,
    Span,
    is_inside_a_word,
    is_mark,
    spans_of_tags,
    split_tag,
    tags_of_spans,
)
from shoestring.data.readers.layouts.inputs import Passage, TextInput
from shoestring.data.readers.reading import pieces
from shoestring.data.readers.recognition import holds_entities
from shoestring.data.readers.records import MOST_LABELS, BadRecord, Conversation, Tagged, listed_entities
from shoestring.data.sampling.batches import IGNORED, RECORD, Batch, Overlong, Sample, spread_indices
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.json_examples import BYTE, JsonExamples, as_line
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import DatasetScan, Part, TextChunk
from shoestring.errors import InputError
from shoestring.runs.record import HeadKind
from shoestring.settings.schema import Settings
from shoestring.settings.units import counted
from shoestring.tasks.evaluation import Entity, Evaluation
from shoestring.tasks.heads.head_task import HeadTask, Judgement, Verdict, evaluation_with, framing_of
from shoestring.tasks.heads.metrics import SetCounts
from shoestring.tasks.task import Defaults, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig

_WINDOW = 512  # tokens, unless --seq says otherwise
_OVERLAP = 0.25  # of a window
_BATCH = 16
_NO_ENTITY = "(none)"
_LOOKED_UP = re.compile(rf"[^\W{UNSPACED}]+|\S")  # a word, for the keyword search
_LONGEST_NAME = 12  # such words
log = logging.getLogger(__name__)


class Window(NamedTuple):
    tokens: range
    decides: range  # those of its tokens that are further from an edge here than in any other window


class Words(NamedTuple):
    """A tokenized text. Punctuation is a word of its own, and so is each token of a script without spaces."""

    ids: list[int]
    firsts: np.ndarray  # each word's first token
    bounds: list[Bounds]


class Reading:
    def __init__(self, tokenization: Tokenization) -> None:
        self.seq = tokenization.seq if tokenization.settings.seq else min(tokenization.seq, _WINDOW)
        self._tokenizer = tokenization.tokenizer
        self._framing = framing_of(tokenization._replace(seq=self.seq))
        self.tags = tokenization.model.labels
        self.numbers = {tag: number for number, tag in enumerate(self.tags)}

    def _tokens(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Each id with its bounds. A long text goes in pieces, as tokenizing takes some hundred bytes a character."""
        done = 0
        for part in pieces([text]):
            for token, (start, end) in zip(*self._tokenizer.encode_with_offsets(part), strict=True):
                yield token, done + start, done + end
            done += len(part)

    def words(self, text: str) -> Words:
        ids = []
        firsts = []
        bounds: list[Bounds] = []
        for index, (token, start, end) in enumerate(self._tokens(text)):
            ids.append(token)
            piece = text[start:end]
            if not piece.strip():
                continue
            start += len(piece) - len(piece.lstrip())
            end -= len(piece) - len(piece.rstrip())
            while end < len(text) and is_mark(text[end]):  # an accent that the tokenizer drops
                end += 1
            if bounds and (start < bounds[-1][1] or is_inside_a_word(text, start)):
                bounds[-1] = bounds[-1][0], end
            else:
                firsts.append(index)
                bounds.append((start, end))
        return Words(ids, np.array(firsts, np.int64), bounds)

    def windows(self, tokens: int) -> Iterator[Window]:
        size = self._framing.max_text_tokens
        overlap = int(_OVERLAP * size)
        for start in range(0, max(1, tokens - overlap), size - overlap):
            stop = min(start + size, tokens)
            first = start + overlap // 2 if start else 0
            yield Window(range(start, stop), range(first, stop if stop == tokens else stop - overlap + overlap // 2))

    def sample(self, words: Words, window: range, tagged: range, targets: np.ndarray) -> Sample:
        """Each word whose first token is in `tagged` has its target."""
        ids_S = np.array(self._framing.single(words.ids[window.start : window.stop]), np.int64)
        targets_S = np.full_like(ids_S, IGNORED)
        inside = slice(*words.firsts.searchsorted([tagged.start, tagged.stop]))
        targets_S[1 + words.firsts[inside] - window.start] = targets[inside]
        return Sample(ids_S, targets_S)

    def log_probs(self, runner: ModelRunner, texts: Sequence[Words]) -> list[np.ndarray]:
        """For each text, those of every tag at every word."""
        samples = (
            self.sample(words, *window, np.zeros_like(words.firsts))
            for words in texts
            for window in self.windows(len(words.ids))
        )
        passes = runner.outputs_in_passes(sample for sample in samples if (sample.targets_S != IGNORED).any())
        found = np.concatenate([np.empty((0, len(self.tags))), *(each.log_softmax(1).numpy() for each in passes)])
        return np.split(found, np.cumsum([len(words.firsts) for words in texts])[:-1])

    def entities(self, item: TextInput, words: Words, log_probs: np.ndarray) -> list[Entity]:
        """If the text came as a list of words, each of those takes the tag of its first part."""
        bounds: Sequence[Bounds] = words.bounds
        tags = [self.tags[number] for number in log_probs.argmax(1)]
        chances = np.exp(log_probs.max(1)).tolist()
        if item.words:
            firsts = np.searchsorted([start for start, _ in bounds], [start for start, _ in item.words])
            pairs = zip(firsts.tolist(), item.words, strict=True)
            parts = [at if at < len(bounds) and bounds[at][0] < end else None for at, (_, end) in pairs]
            tags = [OUTSIDE if at is None else tags[at] for at in parts]
            chances = [1.0 if at is None else chances[at] for at in parts]
            bounds = item.words
        found = []
        for first, stop, label in spans_of_tags(tags):
            start = bounds[first][0]
            end = bounds[stop - 1][1]
            found.append(Entity(start, end, item.text[start:end], label, statistics.fmean(chances[first:stop])))
        return found


class TagPreprocessor:
    def __init__(self, tokenization: Tokenization) -> None:
        self._reading = reading = Reading(tokenization)
        self._skip_bad = bool(tokenization.settings.skip_bad)
        self._labels = sorted({split_tag(tag)[1] for tag in reading.tags} - {""})
        self.dtype: np.dtype[np.unsignedinteger] = BYTE
        fingerprint = tokenization.tokenizer.fingerprint
        self.cache_key: tuple[object, ...] = (fingerprint, "tags", list(reading.tags), reading.seq, self._skip_bad)

    def _lines(self, record: Tagged) -> Iterator[list[int]]:
        reading = self._reading
        if unknown := next((span.label for span in record.entities if span.label not in self._labels), None):
            nearest = difflib.get_close_matches(unknown, self._labels, n=1, cutoff=0)[0]
            bad = BadRecord(f"the model has no tag for {unknown!r}", f"Correct it; the nearest is {nearest!r}.")
            if not self._skip_bad:
                raise bad.at(record.place)
            log.warning("Skipped %s: %s.", record.place, bad.cause)
            return
        words = reading.words(record.text)
        # A published model that is only scored may lack a tag, such as B if it has only I.
        tags = tags_of_spans(record.entities, words.bounds)
        targets = np.array([reading.numbers.get(tag, IGNORED) for tag in tags], np.int64)
        if record.words:
            # A listed word such as @ada has one tag, which says nothing of its later parts unless it is an entity's.
            starts = [start for start, _ in words.bounds]
            is_later = ~np.isin(np.arange(len(starts)), np.searchsorted(starts, [start for start, _ in record.words]))
            targets[is_later & (targets == reading.numbers.get(OUTSIDE))] = IGNORED
        own: dict[str, object] = {RECORD: record.fields()}
        for window, _ in reading.windows(len(words.ids)):
            ids_S, targets_S, *_ = reading.sample(words, window, window, targets)
            if (targets_S != IGNORED).any():
                yield as_line([len(ids_S), len(own)], {"ids": ids_S.tolist(), "targets": targets_S.tolist()} | own)
                own = {}

    def encode(self, chunks: Sequence[TextChunk]) -> Iterable[list[int]]:
        for piece in chunks:
            assert isinstance(piece.conversation, Tagged)
            yield list(itertools.chain.from_iterable(self._lines(piece.conversation)))

    def open(self, path: Path) -> Windows:
        return Windows(path)


class Windows:
    def __init__(self, path: Path) -> None:
        self._examples = JsonExamples(path, 2)
        lengths, has_record = self._examples.numbers.T
        self._firsts = np.flatnonzero(has_record)
        self.samples = len(lengths)
        self.tokens = int(lengths.sum())
        self.longest = int(lengths.max(initial=0))
        self.overlong = Overlong()

    def sample(self, index: int, key: int = 0) -> Sample:
        example = self._examples[index]
        extras = {RECORD: Tagged.of(**example[RECORD])} if RECORD in example else {}
        return Sample(np.array(example["ids"], np.int64), np.array(example["targets"], np.int64), extras=extras)

    def spread(self, share: float) -> Iterator[Sample]:
        """One sample for each text, which is scored whole."""
        count = len(self._firsts)
        return (self.sample(int(self._firsts[index])) for index in spread_indices(count, round(share * count)))


class NameLookup:
    """The keyword search: it finds the names that were taught, the longest first."""

    def __init__(self, taught: Iterable[Tagged]) -> None:
        labels = defaultdict[str, Counter[str]](Counter)
        for record in taught:
            for start, end, label in record.entities:
                labels[record.text[start:end]][label] += 1
        self._labels = {name: counts.most_common(1)[0][0] for name, counts in labels.items()}

    def spans(self, text: str) -> set[Span]:
        bounds = [match.span() for match in _LOOKED_UP.finditer(text)]
        found = set()
        done = 0
        for index, (start, _) in enumerate(bounds):
            ends = (end for _, end in reversed(bounds[index : index + _LONGEST_NAME]))
            if start >= done and (end := next((end for end in ends if text[start:end] in self._labels), None)):
                found.add(Span(start, end, self._labels[text[start:end]]))
                done = end
        return found


def _confusions(expected: set[Span], found: set[Span]) -> Iterator[tuple[str, str]]:
    """An entity with other bounds counts as one that was missed and one that was made up."""
    wanted = {span[:2]: span.label for span in expected}
    given = {span[:2]: span.label for span in found}
    pairs = ((wanted.get(at, _NO_ENTITY), given.get(at, _NO_ENTITY)) for at in sorted(wanted.keys() | given.keys()))
    return (pair for pair in pairs if pair[0] != pair[1])


def _require_entities(has_plain_text: object) -> None:
    if has_plain_text:
        raise InputError(
            "a tagger needs the entities of every text, and the data has text without.\n"
            'Give CoNLL columns, or JSONL such as {"text": "Ada wrote.", "entities": [[0, 3, "person"]]}.'
        )


class Tagging(HeadTask):
    head = "token_classification"
    records = "tagged"
    model_description = "is a tagger"
    data_description = "entities"
    takes_over_from = ("masked_lm", "embedding", "reranking", "sequence_classification", "multi_label_classification")
    preset = "encoder-small"
    main_scores = ("f1",)
    evaluations = 6
    reads_in_windows = True

    def recognises(self, settings: Settings, head: HeadKind | None) -> bool:
        return holds_entities(settings)

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        if base is None:
            return Defaults()
        return Defaults({"seq": min(base.max_seq_len, _WINDOW), "batch": min(_BATCH, data.samples or _BATCH)})

    def labels(self, scan: DatasetScan | None, known: tuple[str, ...], head: HeadKind) -> tuple[str, ...]:
        """A tagger that is fine-tuned keeps its tags, unless the data has none of its labels. New ones come last."""
        if scan is None:
            return known or ("", "")
        _require_entities(scan.size(Part()))
        found = sorted(scan.stats.entities)
        if not 0 < len(found) <= MOST_LABELS // 2:
            count = f"over {MOST_LABELS // 2:,} kinds of entities" if found else "no entities"
            raise InputError(f"the data has {count}.\nCheck which column has them: --columns text=A,entities=B.")
        kept = known if {split_tag(tag)[1] for tag in known} & set(found) else ()
        listed = ", ".join(found[:8]) + (", ..." if found[8:] else ".")
        log.info("The entities have %s: %s", counted(len(found), "label"), listed)
        return tuple(dict.fromkeys([*kept, OUTSIDE, *(f"{prefix}-{label}" for label in found for prefix in "BI")]))

    def require_usable(self, model: ModelConfig) -> None:
        if not model.is_encoder:
            raise InputError("a tagger must be an encoder.\nTry distilbert/distilbert-base-uncased.")

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        _require_entities(not part.is_chat)
        return TagPreprocessor(tokenization)

    def _found(
        self, runner: ModelRunner, tokenization: Tokenization, records: Sequence[Tagged]
    ) -> Iterator[tuple[set[Span], list[float]]]:
        """For each record, the model's entities, and the loss at each word."""
        reading = Reading(tokenization._replace(seq=min(tokenization.seq, runner.seq)))
        texts = [reading.words(record.text) for record in records]
        for record, words, log_probs in zip(records, texts, reading.log_probs(runner, texts), strict=True):
            entities = reading.entities(TextInput(record.text, words=record.words), words, log_probs)
            tags = zip(log_probs, tags_of_spans(record.entities, words.bounds), strict=True)
            losses = [-float(row[reading.numbers[tag]]) for row, tag in tags if tag in reading.numbers]
            yield {Span(each.start, each.end, each.label) for each in entities}, losses

    def score(
        self,
        runner: ModelRunner,
        batches: Iterable[Batch],
        tokenization: Tokenization,
        passages: Sequence[Passage] = (),
    ) -> Evaluation:
        counts = SetCounts()
        nats = 0.0
        words = 0
        texts = 0
        for batch in batches:
            records = [sample.extras[RECORD] for sample in batch]
            for record, (found, losses) in zip(records, self._found(runner, tokenization, records), strict=True):
                counts.add(set(record.entities), found)
                nats += sum(losses)
                words += len(losses)
            texts += len(records)
        return evaluation_with(counts.scores(), nats / max(1, words), texts)

    def judge(
        self,
        runner: ModelRunner | None,
        tokenization: Tokenization,
        records: Sequence[Conversation],
        taught: Sequence[Conversation],
    ) -> Judgement:
        tagged = [record for record in records if isinstance(record, Tagged)]
        if runner:
            spans = [found for found, _ in self._found(runner, tokenization, tagged)]
        else:
            lookup = NameLookup(record for record in taught if isinstance(record, Tagged))
            spans = [lookup.spans(record.text) for record in tagged]
        counts = SetCounts()
        verdicts = []
        confusions = Counter[tuple[str, str]]()
        for record, found in zip(tagged, spans, strict=True):
            expected = set(record.entities)
            counts.add(expected, found)
            confusions.update(_confusions(expected, found))
            listed = [listed_entities(record.text, sorted(each)) for each in (expected, found)]
            verdicts.append(Verdict(record.text, listed[0], listed[1], expected == found))
        return Judgement(counts.scores(), verdicts, confusions)

    def outputs(self, model: ModelConfig) -> tuple[str, ...]:
        return ("entities",)

    def input_length(self, tokenization: Tokenization, item: TextInput) -> int:
        """No text is too long. Few tokenizers make more tokens than a text has bytes, and a space before it."""
        return min(Reading(tokenization).seq, 2 * len(item.text.encode()) + 4)

    def predict(
        self, runner: ModelRunner, tokenization: Tokenization, items: Sequence[TextInput]
    ) -> list[dict[str, Any]]:
        reading = Reading(tokenization._replace(seq=min(tokenization.seq, runner.seq)))
        texts = [reading.words(item.text) for item in items]
        found = map(reading.entities, items, texts, reading.log_probs(runner, texts))
        return [{"entities": list(map(asdict, entities))} for entities in found]
