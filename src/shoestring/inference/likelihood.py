"""How likely a model finds one text after another: for multiple choice, and for lm-eval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shoestring.data import OnProgress
from shoestring.data.questions import MultipleChoice
from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.engine.runner import ModelRunner
from shoestring.errors import InputError
from shoestring.tasks.evaluation import Evaluation, evaluation_of


class Continued(NamedTuple):
    context: list[int]  # at least one token
    ids: list[int]


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool


def _sample(pair: Continued, seq: int) -> Sample:
    """A context that is too long loses its beginning, as in lm-eval."""
    if len(pair.ids) > seq:
        raise InputError(f"a text to score has {len(pair.ids):,} tokens, and the model takes {seq:,}.\nRaise --seq.")
    sample = Sample.of(np.array((pair.context + pair.ids)[-seq - 1 :]))
    sample.targets_S[: len(sample.targets_S) - len(pair.ids)] = IGNORED
    return sample


@torch.no_grad()
def score_continuations(
    runner: ModelRunner, pairs: Sequence[Continued], progress: OnProgress = lambda *_: None
) -> list[Likelihood]:
    """A context that several have in common is computed once."""
    samples = [_sample(pair, runner.seq) for pair in pairs]
    found = {id(sample): Likelihood(0.0, True) for sample in samples}
    batch = Batch(sample for sample, pair in zip(samples, pairs, strict=True) if pair.ids)
    done = 0
    for packed in batch.packed(runner.plan.micro_batch * runner.seq, share_prefixes=True):
        progress("Scoring", done, len(batch))
        for part in runner.at_head(Batch(packed.samples), None):
            log_probs_T, is_missed_T = runner.model.head.score_targets(
                part.hidden_states_TD, part.targets_T, part.context
            )
            sums = zip(part.by_sample(log_probs_T).tolist(), part.by_sample(is_missed_T.float()).tolist(), strict=True)
            for sample, (log_prob, missed) in zip(part.packed.samples, sums, strict=True):
                found[id(sample)] = Likelihood(log_prob, not missed)
        done += len(packed.samples)
    return [found[id(sample)] for sample in samples]


def evaluate_choices(
    runner: ModelRunner, tokenizer: Tokenizer, questions: Sequence[MultipleChoice], progress: OnProgress
) -> Evaluation:
    """Each choice as the continuation of "Question: ...\\nAnswer:", as lm-eval asks. The loss is the right ones'."""
    pairs = []
    for question in questions:
        prompt = question.prompt
        context, *wholes = tokenizer.encode_all([prompt, *(f"{prompt} {choice}" for choice in question.choices)])
        pairs += [Continued(tokenizer.start + context, whole[len(context) :]) for whole in wholes]
        if (longest := len(tokenizer.start) + max(map(len, wholes)) - 1) > runner.seq:
            raise InputError(
                f"{question.place}: the question has {longest:,} tokens, and the model takes {runner.seq:,}.\n"
                "Shorten it, or raise --seq."
            )
    log_probs = np.array([score.log_prob for score in score_continuations(runner, pairs, progress)])
    right = right_by_length = first = 0
    nats = 0.0
    right_ids: list[int] = []
    for question in questions:
        own = log_probs[first : first + len(question.choices)]
        right += int(own.argmax() == question.answer)
        right_by_length += int((own / [max(1, len(choice)) for choice in question.choices]).argmax() == question.answer)
        nats -= float(own[question.answer])
        right_ids += pairs[first + question.answer].ids
        first += len(question.choices)
    size = int(tokenizer.byte_counts[right_ids].sum())
    return evaluation_of(nats, len(right_ids), size, right / len(questions), right_by_length / len(questions))
