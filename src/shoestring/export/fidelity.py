"""Whether rounded weights still give a run's own answers.

The run answers some of its questions once. A model gives the same greedy answer exactly if, fed that answer, its
likeliest token is the run's at every position. So each type of weights costs one forward pass, and no generating.

A head that gives vectors or scores has no likeliest token, so its outputs must be close.

Shapes: S = supervised positions of a sample, T = tokens of a micro-batch, C = tokens of a chunk, K = likeliest tokens.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch, Sample
from shoestring.errors import InputError
from shoestring.export.examples import examples_of
from shoestring.export.tensors import RowReader, block_rows
from shoestring.inference.loading import LoadedModel
from shoestring.models.head import LogitHead
from shoestring.models.saved import ModelFiles
from shoestring.nn.weights import Weight
from shoestring.settings.schema import Settings

Weights = Callable[[Weight], RowReader]  # a model, as a reader of each weight's rows in float32

_TIE = 0.05  # logits this close are a tie, which any other program's arithmetic may break the other way
_LIKELIEST = 4  # tokens that may be in a tie
_ENOUGH_TOKENS = 0.99  # of running text, where many tokens are nearly a tie
_PASS_TOKENS = 512
_SAME_DIRECTION = 0.999  # the least cosine of two vectors that count as one

Unit = Literal["answers", "labels", "tokens", "vectors", "scores"]
_BY_CLOSENESS: dict[str, Unit] = {
    "embedding": "vectors",
    "reranking": "scores",
    "regression": "scores",
    "multi_label_classification": "labels",
}


@dataclass(frozen=True)
class Fidelity:
    """How many of the run's greedy answers an export gives too. Without conversations, of its other outputs."""

    kept: int
    total: int
    unit: Unit
    change: tuple[str, str] | None = None  # one of the run's answers, and how the export's begins
    better_quant: str | None = None  # the smallest type that keeps them, if this one does not

    @property
    def share(self) -> float:
        return self.kept / self.total

    @property
    def is_enough(self) -> bool:
        return self.share >= (_ENOUGH_TOKENS if self.unit == "tokens" else 1)

    def __str__(self) -> str:
        what = "likeliest tokens" if self.unit == "tokens" else self.unit
        return f"{self.kept:,} of the run's {self.total:,} {what}"


def _fill(weights: Weights, weight: Weight, rows: range, into: Tensor) -> None:
    read = weights(weight)
    height = block_rows(weight)
    for start in range(0, len(rows), height):
        into[start : start + height] = read(rows[start : start + height])


def _are_close(unit: Unit, exact: Tensor, rounded: Tensor) -> Tensor:
    """For each row: a vector, a score, or the logits of labels that are each on or off."""
    if unit == "vectors":
        return torch.cosine_similarity(exact, rounded) > _SAME_DIRECTION
    is_close = (exact - rounded).abs() <= _TIE
    if unit == "labels":
        is_close |= (exact > 0) == (rounded > 0)
    return is_close.all(1)


class Reference:
    """What the run's exact weights predict on a sample of its data. `work_bytes` is what reading weights may take."""

    def __init__(self, run: ModelFiles, exact: Weights, settings: Settings, work_bytes: int) -> None:
        self._run = run
        self._work_bytes = work_bytes
        unit, self._samples = examples_of(run, settings)
        self.unit = _BY_CLOSENESS.get(run.config.head, unit)
        self._settings = settings
        if run.config.head in _BY_CLOSENESS:
            self._exact_outputs = self._outputs(exact)
        else:
            self._likeliest = self._predict(exact)

    def _load(self, weights: Weights) -> LoadedModel:
        """A pass takes several samples, if the budget has room for that."""
        run = replace(self._run, config=replace(self._run.config.standard, ternary=False, fully_ternary=False))
        longest = max(len(each.ids_S) for each in self._samples)

        def load(seq: int) -> LoadedModel:
            read = functools.partial(_fill, weights)
            loaded = LoadedModel(run, self._settings.changed(seq=seq), read=read, work_bytes=self._work_bytes)
            with loaded.running():
                return loaded

        with contextlib.suppress(InputError):
            return load(max(longest, min(_PASS_TOKENS, run.config.max_seq_len)))
        return load(longest)

    def _outputs(self, weights: Weights) -> Tensor:
        with self._load(weights) as loaded, loaded.running() as runner:
            return torch.cat([each.cpu() for each in runner.outputs_in_passes(self._samples)])

    @torch.no_grad()
    def _predict(self, weights: Weights) -> list[Tensor]:
        """For each sample, [S, K]: the likeliest token and those that tie with it, filled up with -1."""
        outputs = (
            len(self._run.config.labels) or self._run.tokenizer.size
        )  # the embedding may have rows that no token uses
        count = min(_LIKELIEST, outputs)
        found: dict[int, Tensor] = {}
        with self._load(weights) as loaded, loaded.running() as runner:
            head = runner.model.head
            assert isinstance(head, LogitHead)
            shares = runner.model.shares_prefixes
            for packed in Batch(self._samples).packed(runner.plan.micro_batch * runner.seq, share_prefixes=shares):
                for part in runner.at_head(Batch(packed.samples), None):
                    ids_TK = torch.empty(len(part.targets_T), count, dtype=torch.long)
                    for tokens_C, logits in head.logit_chunks(part.hidden_states_TD, part.targets_T, part.context):
                        best_CK, ids_CK = logits[:, :outputs].topk(count)
                        ids_TK[tokens_C] = ids_CK.where(best_CK >= best_CK[:, :1] - _TIE, -1)
                        del logits  # before the next chunk's are made
                    sizes = [len(Batch([sample]).targets) for sample in part.packed.samples]
                    pieces = ids_TK[part.targets_T >= 0].split(sizes)
                    found.update(zip(map(id, part.packed.samples), pieces, strict=True))
        return [found[id(sample)] for sample in self._samples]

    def _change(self, sample: Sample, is_kept_S: Tensor, ids_S: Tensor) -> tuple[str, str]:
        answer = Batch([sample]).targets.tolist()
        position = int(is_kept_S.int().argmin())
        decode = self._run.tokenizer.decode
        return decode(answer[:-1]).strip(), decode([*answer[:position], int(ids_S[position])]).strip()

    def compare(self, weights: Weights | None) -> Fidelity:
        """`weights` is None for the exact ones."""
        if self._run.config.head in _BY_CLOSENESS:
            outputs = self._outputs(weights) if weights else self._exact_outputs
            is_kept = _are_close(self.unit, self._exact_outputs, outputs)
            return Fidelity(int(is_kept.sum()), len(is_kept), self.unit)
        predicted = [ids_SK[:, 0] for ids_SK in (self._predict(weights) if weights else self._likeliest)]
        kept = [(own_SK == ids_S[:, None]).any(1) for own_SK, ids_S in zip(self._likeliest, predicted, strict=True)]
        if self.unit != "answers":
            return Fidelity(int(torch.cat(kept).sum()), sum(map(len, kept)), self.unit)
        lost = [each for each in zip(self._samples, kept, predicted, strict=True) if not each[1].all()]
        return Fidelity(len(kept) - len(lost), len(kept), self.unit, self._change(*lost[0]) if lost else None)
