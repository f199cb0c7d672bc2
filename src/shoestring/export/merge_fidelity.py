"""How much of a run's tuning is left in a merged GGUF file, after rounding."""

import logging
from dataclasses import dataclass
from pathlib import Path

from shoestring.data.sampling.batches import Batch, evaluation_batches
from shoestring.errors import InputError
from shoestring.inference.loading import LoadedModel
from shoestring.inference.samples import scan_dataset, tokenized
from shoestring.models.saved import ModelFiles, open_saved
from shoestring.settings.schema import Settings
from shoestring.tasks import default_task
from shoestring.tasks.evaluation import evaluate_tokens

_TOKENS = 1500  # of the run's examples, scored three times
_LEAST_GAIN = 0.02  # nats; a share of less would be noise
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MergeFidelity:
    """Losses on the same sample of the run's training examples."""

    base: float
    tuned: float  # with the adapter beside the base
    merged: float

    @property
    def share(self) -> float | None:
        """Of what the tuning gained. None if it gained too little to tell."""
        gain = self.base - self.tuned
        return (self.base - self.merged) / gain if gain >= _LEAST_GAIN else None


def _examples(run: ModelFiles) -> list[Batch]:
    settings: Settings = run.metadata["settings"]
    if settings.reward:
        raise InputError("the run has prompts, and no answers to measure by.")
    scan = scan_dataset(settings, settings.columns, lambda *_: None, "examples", split="train")
    with tokenized(
        scan, default_task(run.config.head), settings, run.config, run.tokenizer, settings.seq or run.config.max_seq_len
    ) as files:
        return list(evaluation_batches(files, 1, _TOKENS))


def _loss(saved: ModelFiles, batches: list[Batch], settings: Settings) -> float:
    seq = max(batch.tokens for batch in batches)
    with LoadedModel(saved, settings.changed(seq=seq)) as loaded, loaded.running() as runner:
        return evaluate_tokens(runner, batches, saved.tokenizer).loss


def measure_merge_fidelity(run: ModelFiles, merged_file: Path, settings: Settings) -> MergeFidelity | None:
    """None, with a remark, if it cannot be measured: the file itself is good."""
    try:
        with open_saved(str(merged_file)) as merged:
            batches = _examples(run)
            return MergeFidelity(*(_loss(each, batches, settings) for each in (run.without_adapters, run, merged)))
    except InputError as error:
        log.warning("How much of the tuning survived the rounding was not measured: %s", str(error).splitlines()[0])
        return None
