"""An embedding model: a text becomes a vector, and a query's is near those of its passages.

Shapes: N = passages, D = width.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shoestring.data.readers.layouts.inputs import Passage, TextInput
from shoestring.data.readers.recognition import holds_queries
from shoestring.data.readers.records import Query
from shoestring.data.sampling.batches import IGNORED, Sample
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.queries import Draw
from shoestring.data.scan import DatasetScan
from shoestring.errors import InputError
from shoestring.runs.record import HeadKind
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import Settings
from shoestring.tasks.heads.head_task import framing_of
from shoestring.tasks.heads.search import Asked, Searcher, SearchTask
from shoestring.tasks.task import Defaults, Epochs, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig
    from shoestring.models.stage import Model
    from shoestring.objectives.objective import Objective

# By the kind of data: the batch, the hard negatives, and the learning rate of a full fine-tune as a share of the usual.
_RECIPES = {"labelled texts": (64, 0, 0.4), "queries with passages": (32, 1, 0.12), "scored pairs": (32, 0, 0.12)}
_LARGEST_RECIPE = 64, 1, 0.12  # until the data is read
_QUERIES_AT_ONCE = 256
log = logging.getLogger(__name__)


class TextEncoder:
    def __init__(self, tokenization: Tokenization) -> None:
        self._tokenizer = tokenization.tokenizer
        self._framing = framing_of(tokenization)
        self._pooling = pooling = tokenization.model.pooling
        self.prompts = {"query": pooling.query_prompt, "passage": pooling.passage_prompt, None: pooling.default_prompt}
        self.seq = tokenization.seq
        self.cache_key: tuple[object, ...] = ("embed", self._tokenizer.fingerprint, *self.prompts.values())

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.lower() if self._pooling.lowercases else text)

    def length(self, text: str, role: str | None) -> int:
        return len(self._ids(self.prompts[role] + text)) + self._framing.extra

    def sample(self, text: str, role: str | None) -> Sample:
        """The tokens that are pooled have a target."""
        prompt = self.prompts[role]
        ids_S = np.array(self._framing.single(self._ids(prompt + text)), np.int64)
        targets_S = np.zeros_like(ids_S)
        if prompt and not self._pooling.includes_prompt:
            targets_S[: min(1 + len(self._ids(prompt)), len(ids_S) - 1)] = IGNORED
        return Sample(ids_S, targets_S)

    def lengths(self, record: Query) -> tuple[int, int]:
        role = _second_role(record.is_symmetric)
        passages = (*record.positives, *record.negatives) or (record.query,)
        return self.length(record.query, "query"), max(self.length(text, role) for text in passages)

    def longest(self, query_lengths: np.ndarray, passage_lengths: np.ndarray) -> np.ndarray:
        longest: np.ndarray = np.maximum(query_lengths, passage_lengths)
        return longest

    def mean_length(self, query_lengths: np.ndarray, passage_lengths: np.ndarray, negatives: int) -> np.ndarray:
        total = query_lengths.clip(max=self.seq) + (1 + negatives) * passage_lengths.clip(max=self.seq)
        mean: np.ndarray = total / (2 + negatives)
        return mean

    def samples(self, draw: Draw) -> list[Sample]:
        role = _second_role(draw.record.is_symmetric)
        query = self.sample(draw.record.query, "query")
        if draw.score is not None:
            return [query.with_extras(score=draw.score), self.sample(draw.positive.text, role)]
        query = query.with_extras(relevant=draw.relevant)
        passages = [self.sample(text, role).with_extras(key=key) for text, key in (draw.positive, *draw.negatives)]
        if draw.record.label is not None:  # each of the two searches for the other
            query = query.with_extras(key=draw.positive.key)
            passages[0] = passages[0].with_extras(relevant=draw.relevant)
        return [query, *passages]

    def vectors(self, runner: ModelRunner, texts: Iterable[tuple[str, str | None]]) -> Iterator[np.ndarray]:
        """One for each text and its role."""
        for vectors in runner.outputs_in_passes(itertools.starmap(self.sample, texts)):
            yield from vectors.numpy()


def _second_role(is_symmetric: bool) -> str:
    return "query" if is_symmetric else "passage"


class VectorSearcher:
    """By the cosine. The passages are embedded at its first use."""

    def __init__(self, tokenization: Tokenization, passages: Sequence[Passage], role: str) -> None:
        from shoestring.objectives.contrastive import SCALE

        self._encoder = TextEncoder(tokenization)
        self._width = tokenization.model.shape.width
        self._scale = SCALE
        self._passages = functools.cache(lambda runner: self._units(runner, [each.text for each in passages], role))

    def _units(self, runner: ModelRunner, texts: Sequence[str], role: str) -> np.ndarray:
        units_ND = np.empty((len(texts), self._width), np.float32)
        for row, vector in enumerate(self._encoder.vectors(runner, ((text, role) for text in texts))):
            units_ND[row] = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return units_ND

    def logits(self, runner: ModelRunner, asked: Sequence[Asked], top: int) -> Iterator[np.ndarray]:
        passages_ND = self._passages(runner)
        for start in range(0, len(asked), _QUERIES_AT_ONCE):
            for unit in self._units(runner, [each.query for each in asked[start : start + _QUERIES_AT_ONCE]], "query"):
                yield self._scale * np.einsum("nd,d->n", passages_ND, unit)  # NumPy's BLAS would start its own threads

    def pair_logits(self, runner: ModelRunner, pairs: Sequence[tuple[str, int]]) -> list[float]:
        passages_ND = self._passages(runner)
        units = self._units(runner, [query for query, _ in pairs], "query")
        return [self._scale * float((unit * passages_ND[at]).sum()) for unit, (_, at) in zip(units, pairs, strict=True)]

    def score(self, logit: float) -> float:
        return logit / self._scale


class Embedding(SearchTask):
    head = "embedding"
    model_description = "makes embeddings"
    data_description = "queries and their passages"
    takes_over_from = ("masked_lm",)
    settings = (*SearchTask.settings, "query_prompt", "passage_prompt")
    epochs = Epochs(1, 40, 10)

    def recognises(self, settings: Settings, head: HeadKind | None) -> bool:
        return holds_queries(settings)

    def traits(self, scan: DatasetScan, settings: Settings, model: ModelConfig) -> Mapping[str, Any]:
        traits = super().traits(scan, settings, model)
        if traits["kind"] == "labelled texts":
            log.info("Texts with the same label will be near each other. For a classifier: --objective classify")
        return traits

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        batch, negatives, lr_factor = _RECIPES.get(data.traits.get("kind", ""), _LARGEST_RECIPE)
        as_embedder = base and replace(base, head=self.head)
        values = self.shared_defaults(as_embedder, data, batch=batch, queries=500) | {"negatives": negatives}
        return Defaults(values, lr_factor if base and not settings.lora else 1.0)

    def samples_per_record(self, settings: Settings) -> int:
        return 2 + (settings.negatives or 0)

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        super().check(config, model, base)
        if config.sync_every:
            raise InputError(
                "--sync-every would keep each process from the others' passages, which are its negatives.\n"
                "Leave it out; --compression also spares a slow link."
            )

    def require_usable(self, model: ModelConfig) -> None:
        if model.pooling.unsupported:
            raise InputError(
                f"the embedding model has {model.pooling.unsupported}, which Shoestring cannot run.\n"
                "Choose one with mean, CLS, max or last-token pooling and no further layer."
            )

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.contrastive import Contrastive

        return Contrastive(config.sequences, config.batch)

    def encoder(self, tokenization: Tokenization) -> TextEncoder:
        return TextEncoder(tokenization)

    def searcher(self, tokenization: Tokenization, passages: Sequence[Passage], *, is_symmetric: bool) -> Searcher:
        return VectorSearcher(tokenization, passages, _second_role(is_symmetric))

    def outputs(self, model: ModelConfig) -> tuple[str, ...]:
        return ("embedding",)

    def input_length(self, tokenization: Tokenization, item: TextInput) -> int:
        return TextEncoder(tokenization).length(item.text, item.role)

    def predict(
        self, runner: ModelRunner, tokenization: Tokenization, items: Sequence[TextInput]
    ) -> list[dict[str, Any]]:
        vectors = TextEncoder(tokenization).vectors(runner, ((item.text, item.role) for item in items))
        return [{"embedding": [float(str(value)) for value in vector]} for vector in vectors]  # with float32's digits
