"""How likely a model finds one text after another: for multiple choice, and for lm-eval."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from shoestring.data import OnProgress
from shoestring.data.questions import MultipleChoice
from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.engine.runner import ModelRunner
from shoestring.errors import InputError
from shoestring.inference.loading import LoadedModel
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
        raise InputError(f"a text to score has {len(pair.ids):,} tokens, and the model takes {seq:,}.\nShorten it.")
    sample = Sample.of(np.array((pair.context + pair.ids)[-seq - 1 :]))
    sample.targets_S[: len(sample.targets_S) - len(pair.ids)] = IGNORED
    return sample


def length_for(loaded: LoadedModel, pairs: Sequence[Continued]) -> int:
    """The length in which to score them: that of the longest, if the model's context allows."""
    return min(loaded.max_seq_len, max([loaded.seq, *(len(pair.context) + len(pair.ids) - 1 for pair in pairs)]))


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
    loaded: LoadedModel, asked: Sequence[MultipleChoice], overlong: str | None, progress: OnProgress
) -> Evaluation:
    """Each choice as the continuation of "Question: ...\\nAnswer:", as lm-eval asks. The loss is the right ones'."""
    tokenizer = loaded.saved.tokenizer
    questions = []
    pairs = []
    too_long = 0
    for question in asked:
        prompt = question.prompt
        context, *wholes = tokenizer.encode_all([prompt, *(f"{prompt} {choice}" for choice in question.choices)])
        if len(tokenizer.start) + max(map(len, wholes)) - 1 > loaded.max_seq_len:
            too_long += 1
            if overlong == "skip":
                continue
            if overlong != "cut":
                raise loaded.overlong_error(f"{question.place} is")
        questions.append(question)
        pairs += [Continued(tokenizer.start + context, whole[len(context) :]) for whole in wholes]
    if not questions:
        raise InputError("every question was skipped, so there is nothing to evaluate.\nGive --overlong cut.")
    with loaded.running(length_for(loaded, pairs)) as runner:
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
    result = evaluation_of(nats, len(right_ids), size, right / len(questions), right_by_length / len(questions))
    return replace(result, overlong=too_long)
