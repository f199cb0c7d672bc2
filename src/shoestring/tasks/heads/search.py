"""What embedding models and rerankers share: their data, and how well they search. Shapes: N = passages."""

from __future__ import annotations

import statistics
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from shoestring.data.keyword_search import KeywordSearch
from shoestring.data.readers.layouts.inputs import Passage
from shoestring.data.readers.layouts.labels import label_key
from shoestring.data.readers.records import Conversation, Query
from shoestring.data.sampling.batches import RECORD, Batch, spread_indices
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.queries import MINING_BYTES, QueryEncoder, QueryPreprocessor
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import DatasetScan, Part
from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.tasks.evaluation import Evaluation
from shoestring.tasks.heads.head_task import HeadTask, Judgement, Verdict, evaluation_with
from shoestring.tasks.heads.metrics import ranking_of, ranking_scores, spearman
from shoestring.tasks.task import ModelInTraining, Task, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig

_LONGEST_SEQ = 1024  # by default
_TAUGHT_FOR_EACH = 4  # records whose passages are searched too, for each query of a comparison
_FEWEST_TAUGHT = 200


class Asked(NamedTuple):
    """A query. When it is scored, the indices of its passages are known."""

    query: str
    relevant: Sequence[int] = ()
    negatives: Sequence[int] = ()  # those that the data names


class Searcher(Protocol):
    """A way to search some passages."""

    def logits(self, runner: ModelRunner, asked: Sequence[Asked], top: int) -> Iterator[np.ndarray]:
        """For each query, [N]. Beyond the `top` that it must rank, passages may have minus infinity."""

    def pair_logits(self, runner: ModelRunner, pairs: Sequence[tuple[str, int]]) -> list[float]:
        """For queries, each with the index of one passage."""

    def score(self, logit: float) -> float:
        """As users are given it."""


class KeywordSearcher:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._search = KeywordSearch(passage.text for passage in passages)

    def logits(self, runner: object, asked: Sequence[Asked], top: int) -> Iterator[np.ndarray]:
        return (self._search.scores(each.query) for each in asked)

    def pair_logits(self, runner: object, pairs: Sequence[tuple[str, int]]) -> list[float]:
        return [float(self._search.scores(query)[index]) for query, index in pairs]

    def score(self, logit: float) -> float:
        return logit


def passages_of(records: Iterable[Conversation]) -> Iterator[Passage]:
    for record in records:
        assert isinstance(record, Query)
        if record.label is not None:
            yield Passage(record.query, label=record.label)
        yield from map(Passage, (*record.positives, *record.negatives))


class SearchTest:
    """Queries, the passages that they search, and which of those are right."""

    def __init__(self, records: Sequence[Query], others: Sequence[Passage]) -> None:
        """Labelled texts search the others, or each other if there are none."""
        self._records = records
        is_labelled = records[0].label is not None
        own = [] if is_labelled and others else passages_of(records)
        self.passages = list(dict.fromkeys(Passage(text, label=label) for text, _, label in (*own, *others)))
        self.is_symmetric = records[0].is_symmetric
        self._index = {passage.text: index for index, passage in enumerate(self.passages)}
        self._hides_itself = is_labelled and not others
        relevant = self._by_label() if is_labelled else self._by_query()
        self._asked = [(record, indices) for record, indices in relevant if len(indices) > self._hides_itself]
        if not self._asked:
            raise InputError(
                "no text has another with its label to be found.\n"
                "Give more texts for each label; to score against the training texts, name them with --passages."
            )

    def _by_label(self) -> list[tuple[Query, list[int]]]:
        indices = defaultdict(list)
        for index, passage in enumerate(self.passages):
            indices[label_key(passage.label or "")].append(index)
        return [(record, indices[label_key(record.label or "")]) for record in self._records]

    def _by_query(self) -> list[tuple[Query, list[int]]]:
        """Rows with the same query are one. Of scored pairs, those in the upper half of the range are right."""
        scores = [record.score for record in self._records if record.score is not None]
        threshold = (min(scores, default=0) + max(scores, default=0)) / 2
        found: dict[str, tuple[Query, set[int]]] = {}
        for record in self._records:
            if record.score is None or record.score >= threshold:
                indices = found.setdefault(record.question, (record, set()))[1]
                indices.update(self._index[text] for text in record.positives)
        return [(record, sorted(indices)) for record, indices in found.values()]

    def _shown(self, index: int) -> str:
        text, _, label = self.passages[index]
        return text if label is None else f"{label}: {text}"

    def run(self, runner: Any, searcher: Searcher) -> tuple[Judgement, float]:
        """Also return the loss."""
        asked = []
        for record, relevant in self._asked:
            if self._hides_itself:
                relevant = [index for index in relevant if self.passages[index].text != record.query]
            asked.append(Asked(record.query, relevant, [self._index[text] for text in record.negatives]))
        rankings = []
        verdicts = []
        for (record, _), each, logits_N in zip(self._asked, asked, searcher.logits(runner, asked, 10), strict=True):
            if self._hides_itself:
                logits_N[self._index[record.query]] = -np.inf
            is_relevant_N = np.zeros(len(logits_N), bool)
            is_relevant_N[each.relevant] = True
            rankings.append(ranking := ranking_of(logits_N, is_relevant_N))
            expected = record.label or record.positives[0]
            verdicts.append(Verdict(record.query, expected, self._shown(ranking.first), ranking.rank == 1))
        scores = ranking_scores(rankings)
        scored = [record for record in self._records if record.score is not None]
        if len({record.score for record in scored}) > 1:
            found = searcher.pair_logits(runner, [(each.query, self._index[each.positives[0]]) for each in scored])
            scores = {"spearman": spearman([record.score or 0.0 for record in scored], found)} | scores
        return Judgement(scores, verdicts), statistics.fmean(each.loss for each in rankings)


def _records_in(batches: Iterable[Batch]) -> list[Query]:
    return [sample.extras[RECORD] for batch in batches for sample in batch]


def _require_one_kind(places: Mapping[str, str]) -> None:
    if len(places) > 1:
        found = " and ".join(f"{kind} ({place})" for kind, place in places.items())
        raise InputError(f"the data has {found}.\nGive one kind at a time.")


class SearchTask(HeadTask):
    records = "queries"
    settings: tuple[str, ...] = (*Task.settings, "negatives")
    preset = "encoder-small"
    main_scores = ("spearman", "ndcg_at_10")
    overlong = "cut"  # as sentence-transformers does, though that does not say so
    evaluations = 5
    work_bytes = MINING_BYTES

    def traits(self, scan: DatasetScan, settings: Settings, model: ModelConfig) -> Mapping[str, Any]:
        _require_one_kind(scan.stats.query_kinds)
        _require_queries(not scan.stats.query_kinds or scan.size(Part()), self.name)
        (kind,) = scan.stats.query_kinds
        if len(scan.stats.targets) < 2:
            what = {"labelled texts": "label", "scored pairs": "score"}.get(kind, "passage")
            raise InputError(f"every row has the same {what}, so there is nothing to tell apart.\nCheck the columns.")
        if kind == "scored pairs" and settings.negatives and not settings.format:
            raise InputError("--negatives has no effect on scored pairs.\nLeave it out.")
        return {"kind": kind}

    def shared_defaults(
        self, base: ModelConfig | None, data: DataInfo, *, batch: int, queries: int
    ) -> dict[str, object]:
        """`queries` are scored in each evaluation."""
        return {
            "overlong": self.overlong,
            "seq": min(base.max_input_len, _LONGEST_SEQ) if base else None,
            "batch": min(batch, data.samples or batch),
            "eval_tokens": round(queries * data.mean_length) or None,
        }

    @abstractmethod
    def encoder(self, tokenization: Tokenization) -> QueryEncoder: ...

    @abstractmethod
    def searcher(self, tokenization: Tokenization, passages: Sequence[Passage], *, is_symmetric: bool) -> Searcher:
        """With `is_symmetric`, the passages are texts of the queries' own kind."""

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        _require_queries(not part.is_chat, self.name)
        settings = tokenization.settings
        return QueryPreprocessor(self.encoder(tokenization), settings.negatives or 0, skips=settings.overlong == "skip")

    def scoring_bytes(self, model: ModelConfig, texts: int, characters: int) -> int:
        return texts * (4 * model.shape.width + 1500) + 16 * characters

    def _tested(
        self,
        runner: ModelRunner | None,
        tokenization: Tokenization,
        records: Sequence[Query],
        others: Sequence[Passage],
    ) -> tuple[Judgement, float]:
        _require_one_kind({record.kind: f"such as {record.query!r:.40}" for record in records})
        test = SearchTest(records, others)
        if runner is None:
            return test.run(None, KeywordSearcher(test.passages))
        tokenization = tokenization._replace(seq=min(tokenization.seq, runner.seq))
        return test.run(runner, self.searcher(tokenization, test.passages, is_symmetric=test.is_symmetric))

    def score(
        self,
        runner: ModelRunner,
        batches: Iterable[Batch],
        tokenization: Tokenization,
        passages: Sequence[Passage] = (),
    ) -> Evaluation:
        judgement, loss = self._tested(runner, tokenization, _records_in(batches), passages)
        return evaluation_with(judgement.scores, loss, len(judgement.verdicts))

    def validate(self, batches: Iterable[Batch], model: ModelInTraining) -> dict[str, float]:
        """The held-out queries also search the passages of as many taught ones."""
        batches = list(batches)
        records = _records_in(batches)
        taught = _records_in([model.taught_samples(max(len(records), _FEWEST_TAUGHT))])
        others = [] if records[0].score is not None else list(passages_of(taught))
        labels = {label_key(passage.label) for passage in others if passage.label}
        if labels and not any(label_key(record.label or "") in labels for record in records):
            others += passages_of(records)  # of very many labels, those few taught texts may have none
        return self.as_row(self.score(model.runner, batches, model.tokenization, others))

    def judge(
        self,
        runner: ModelRunner | None,
        tokenization: Tokenization,
        records: Sequence[Conversation],
        taught: Sequence[Conversation],
    ) -> Judgement:
        queries = [record for record in records if isinstance(record, Query)]
        count = max(_TAUGHT_FOR_EACH * len(records), _FEWEST_TAUGHT) if queries[0].score is None else 0
        others = [taught[index] for index in spread_indices(len(taught), count)] if count else []
        return self._tested(runner, tokenization, queries, list(passages_of(others)))[0]

    def next_command(self, run: str, *, chats: bool) -> str:
        return f"predict {run} QUERIES --passages FILE"


def _require_queries(has_plain_text: object, name: str) -> None:
    if has_plain_text:
        raise InputError(
            f"--objective {name} learns from queries and their passages, and the data has plain text.\n"
            "Have a model write the queries with `shoestring synth`, or learn the text with --objective masked."
        )
