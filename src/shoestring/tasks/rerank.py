"""A reranker, or cross-encoder: it reads a query and a passage together, and scores how well they go together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shoestring.data.keyword_search import KeywordSearch
from shoestring.data.readers.layouts.inputs import Passage, TextInput
from shoestring.data.readers.records import BadRecord, Query
from shoestring.data.sampling.batches import IGNORED, Sample
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.queries import Draw
from shoestring.data.scan import DatasetScan
from shoestring.errors import InputError
from shoestring.runs.record import HeadKind
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import Settings
from shoestring.tasks.heads.head_task import framing_of, with_types
from shoestring.tasks.heads.search import Asked, Searcher, SearchTask
from shoestring.tasks.task import Defaults, Epochs, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig
    from shoestring.models.stage import Model
    from shoestring.objectives.objective import Objective

_NEGATIVES = 3
_LR_FACTOR = 0.4  # of a full fine-tune
_SEARCHED = 50  # passages that `predict` takes from the keyword search, for the model to rank


class PairEncoder:
    def __init__(self, tokenization: Tokenization) -> None:
        self._tokenizer = tokenization.tokenizer
        self._model = tokenization.model
        self._framing = framing_of(tokenization)
        self.seq = tokenization.seq
        self.cache_key: tuple[object, ...] = ("rerank", self._tokenizer.fingerprint)

    def sample(self, query: str, passage: str) -> Sample:
        ids, second_text = self._framing.pair(*self._tokenizer.encode_all([query, passage]))
        targets_S = np.full(len(ids), IGNORED)
        targets_S[0] = 0
        return with_types(Sample(np.array(ids, np.int64), targets_S), second_text, self._model)

    def lengths(self, record: Query) -> tuple[int, int]:
        query, *passages = map(len, self._tokenizer.encode_all([record.query, *record.positives, *record.negatives]))
        return query + self._framing.pair_extra, max(passages, default=query)

    def longest(self, query_lengths: np.ndarray, passage_lengths: np.ndarray) -> np.ndarray:
        longest: np.ndarray = query_lengths + passage_lengths
        return longest

    def mean_length(self, query_lengths: np.ndarray, passage_lengths: np.ndarray, negatives: int) -> np.ndarray:
        return self.longest(query_lengths, passage_lengths).clip(max=self.seq)

    def samples(self, draw: Draw) -> list[Sample]:
        """The right passage weighs as much as all the wrong ones."""
        query = draw.record.query
        value = np.array([1.0 if draw.score is None else draw.score])
        right = self.sample(query, draw.positive.text).with_extras(values=value, weight=max(1, len(draw.negatives)))
        return [right, *(self.sample(query, text).with_extras(values=np.zeros(1)) for text, _ in draw.negatives)]

    def logits(self, runner: ModelRunner, pairs: Iterable[tuple[str, str]]) -> list[float]:
        outputs = runner.outputs_in_passes(self.sample(*pair) for pair in pairs)
        return [logit for logits in outputs for logit in logits[:, 0].tolist()]

    def score(self, logit: float) -> float:
        return (1 + math.tanh(logit / 2)) / 2 if self._model.has_sigmoid else logit


class RerankingSearcher:
    """The model ranks what a keyword search finds. When it is scored, a right passage is always among those."""

    def __init__(self, tokenization: Tokenization, passages: Sequence[Passage]) -> None:
        self._encoder = PairEncoder(tokenization)
        self._texts = [passage.text for passage in passages]
        self._keywords = KeywordSearch(self._texts)

    def _candidates(self, asked: Asked, top: int) -> list[int]:
        scores = self._keywords.scores(asked.query)
        found = np.argsort(-scores, kind="stable")[: top if asked.relevant else max(top, _SEARCHED)].tolist()
        if not asked.relevant:
            return list(found)
        right = max(asked.relevant, key=scores.__getitem__)
        return list(dict.fromkeys([right, *asked.negatives, *found]))[:top]

    def logits(self, runner: ModelRunner, asked: Sequence[Asked], top: int) -> Iterator[np.ndarray]:
        for each in asked:
            candidates = self._candidates(each, top)
            logits = np.full(len(self._texts), -np.inf, np.float32)
            logits[candidates] = self.pair_logits(runner, [(each.query, index) for index in candidates])
            yield logits

    def pair_logits(self, runner: ModelRunner, pairs: Sequence[tuple[str, int]]) -> list[float]:
        return self._encoder.logits(runner, ((query, self._texts[index]) for query, index in pairs))

    def score(self, logit: float) -> float:
        return self._encoder.score(logit)


class Reranking(SearchTask):
    head = "reranking"
    model_description = "is a reranker"
    epochs = Epochs(1, 40, 4)
    min_eval_examples = 0
    takes_pairs = True
    most_compared = 100  # each takes ten passes

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        is_scored = data.traits.get("kind") == "scored pairs"
        as_reranker = base and replace(base, head=self.head)
        values = self.shared_defaults(as_reranker, data, batch=32 if is_scored else 8, queries=200 if is_scored else 50)
        values["negatives"] = 0 if is_scored else _NEGATIVES
        if settings.negatives == 0 and data.traits and not is_scored:
            raise InputError("with --negatives 0, a reranker would see only right passages.\nRaise it.")
        return Defaults(values, _LR_FACTOR if base and not settings.lora else 1.0)

    def samples_per_record(self, settings: Settings) -> int:
        return 1 + (settings.negatives or 0)

    def labels(self, scan: DatasetScan | None, known: tuple[str, ...], head: HeadKind) -> tuple[str, ...]:
        return known or ("LABEL_0",)

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.pointwise import BinaryCrossEntropy

        return BinaryCrossEntropy()

    def require_usable(self, model: ModelConfig) -> None:
        if not model.is_encoder:
            raise InputError("a reranker must be an encoder.\nTry cross-encoder/ms-marco-MiniLM-L6-v2.")

    def encoder(self, tokenization: Tokenization) -> PairEncoder:
        return PairEncoder(tokenization)

    def searcher(self, tokenization: Tokenization, passages: Sequence[Passage], *, is_symmetric: bool) -> Searcher:
        return RerankingSearcher(tokenization, passages)

    def outputs(self, model: ModelConfig) -> tuple[str, ...]:
        return ("score",)

    def input_length(self, tokenization: Tokenization, item: TextInput) -> int:
        if not (item.second or "").strip():
            fix = "Give each row a query and a passage, or name a file to search with --passages."
            raise BadRecord("the query has no passage to score", fix)
        return sum(PairEncoder(tokenization).lengths(Query.of(item.text, [item.second or ""])))

    def predict(
        self, runner: ModelRunner, tokenization: Tokenization, items: Sequence[TextInput]
    ) -> list[dict[str, Any]]:
        encoder = PairEncoder(tokenization)
        logits = encoder.logits(runner, ((item.text, item.second or "") for item in items))
        return [{"score": encoder.score(logit)} for logit in logits]
