"""What `train` does beside its steps: the base writes for the run, and the model is validated, saved and compared.

How long a model's answers will be cannot be known, so the lengths here are those that SmolLM2 writes.
"""

from typing import NamedTuple

from shoestring.data.facts.general import everyday_questions
from shoestring.data.facts.lessons import DECLINE_SHARE
from shoestring.inference.comparing import FEWEST_SLOTS
from shoestring.kernels.device import HERE
from shoestring.planning.cost_model import Rates
from shoestring.planning.plan import Plan
from shoestring.planning.rates import writing_rate
from shoestring.settings.run_config import default
from shoestring.settings.schema import HELD_OUT
from shoestring.synth.replay import replayed_prompts
from shoestring.training.setup.run_setup import RunSetup

MOST_ASKED = 200  # examples of each kind
FEWEST_HELD_OUT = 20  # to score by
FEWEST_CHARACTERS = 40_000  # that a task with scores of its own is compared on, however short the run
_FEWEST_ASKED = 10
_ASKED_A_STEP = 2  # so that asking takes a short run about a third of its time, and a long one far less
_MOST_QUESTIONS = 256  # that a base writes about a table, of each kind
_GENERAL_PROMPT_TOKENS = 12
_USUAL_SLOTS = 48  # in use, on average
# These cost as much as so many tokens.
_PASS_COST = 12
_LOADING_COST = 400
_FINISHING_S = 2.0  # to write `model/` and its card
_CHARACTERS_A_TOKEN = 4


class OtherWork(NamedTuple):
    """In seconds."""

    starting: float = 0.0  # only in `plan`: a run that shows its forecast has done this
    writing: float = 0.0
    validating: float = 0.0
    saving: float = 0.0
    comparing: float = 0.0


class _Requests(NamedTuple):
    number: float
    read: float  # tokens of each prompt that it shares with no other
    written: float
    is_scored: bool = False  # its answer is given, and takes no pass for each token


def examples_asked(steps: int) -> int:
    """Of each kind, in the comparison that ends a run of so many steps."""
    return min(max(_FEWEST_ASKED, _ASKED_A_STEP * steps), MOST_ASKED)


def referenced_steps(steps: int) -> int:
    """Those whose batches the reference model scores, which leaves room to extend the run."""
    return 2 * (steps + 8)


def _written(setup: RunSetup) -> list[_Requests]:
    config = setup.config
    replayed = replayed_prompts(config) if config.replay else 0
    requests = [_Requests(replayed, _GENERAL_PROMPT_TOKENS, 16)] if replayed else []
    scored = float(replayed)
    if wordings := (config.augment or 0) * setup.data.facts:
        requests += 2 * [_Requests(min(_MOST_QUESTIONS, wordings), 5, 10)]
        scored = wordings * config.replayed / config.batch / (1 - (DECLINE_SHARE if config.decline else 0))
    return [*requests, _Requests(scored, 20, 16, is_scored=True)] if scored else requests


def _held_out(setup: RunSetup) -> float:
    """About how many examples. Files that are given for validation have not been counted."""
    if setup.config.val or setup.data.validates_on_taught:
        return setup.data.samples
    return setup.data.samples * default(setup.config.hold_out, HELD_OUT)


def _asked(setup: RunSetup, steps: int) -> list[list[_Requests]]:
    """Of the model as it was, and of the tuned one."""
    config = setup.config
    data = setup.data
    is_chat = config.is_tuning and setup.model_config.generates and (data.has_conversations or config.replay)
    if config.compare is False or config.deadline or not (HERE.is_cpu and is_chat):
        return []
    most = examples_asked(steps)
    held_out = _held_out(setup)
    examples = min(most, held_out) + (min(most, data.samples) if data.facts or held_out < FEWEST_HELD_OUT else 0)
    examples = examples if data.has_conversations else 0
    read = max(1.0, data.mean_length - data.mean_targets - data.shared_prefix)
    everyday = min(most, len(everyday_questions()))
    untuned = 1.5 * data.mean_targets + 8  # it usually runs on until it is cut off
    return [
        [_Requests(examples, read, written), _Requests(everyday, _GENERAL_PROMPT_TOKENS, 24)]
        for written in (untuned, data.mean_targets)
    ]


def _tokens_worth(requests: list[_Requests], head_share: float, slots: int) -> float:
    """The work of loading a model and answering, in tokens that go through all of it."""
    total = float(_LOADING_COST) if requests else 0.0
    for each in requests:
        total += each.number * (each.read * (1 - head_share) + each.written)
        if each.number and not each.is_scored:
            total += _PASS_COST * each.written * max(1.0, each.number / slots)
    return total


def _validations(setup: RunSetup, first_step: int) -> int:
    config = setup.config
    if not (config.eval_every and config.eval_tokens):
        return 0
    times = -(-config.lr_schedule.steps // config.eval_every) - first_step // config.eval_every
    return times + (config.is_tuning and first_step == 0)


def _forward_s(setup: RunSetup, tokens: float, step_s: float) -> float:
    """For so many tokens of the held-out data, or for all of it."""
    job = setup.job
    samples = min(tokens / (job.fill * job.seq), _held_out(setup))
    forward_share = 1 / 2 if setup.config.lora else 1 / 3
    return samples / job.batch * forward_share * step_s / (1 + job.objective.preparing_work)


def _spare_reference_s(setup: RunSetup, step_s: float) -> float:
    """For the batches that the reference model scores beyond those of the steps."""
    config = setup.config
    objective = setup.job.objective
    steps = config.lr_schedule.steps
    batches = min(referenced_steps(steps), setup.data.samples / config.batch)
    return max(0, batches - steps) * step_s * objective.reference_work / (1 + objective.preparing_work)


def _task_comparison_s(setup: RunSetup, step_s: float) -> float:
    """The tuned model goes through the records, and then the model as it was or a keyword search."""
    config = setup.config
    if config.compare is False or config.deadline or not (config.is_tuning and setup.task.main_scores):
        return 0.0
    job = setup.job
    characters = max(FEWEST_CHARACTERS, config.lr_schedule.steps * job.batch * job.fill * job.seq)
    return 2 * _forward_s(setup, characters / _CHARACTERS_A_TOKEN, step_s)


def other_work(
    setup: RunSetup, plan: Plan, first_step: int, step_s: float, saved_bytes: int, patience: float
) -> OtherWork:
    """`saved_bytes` are those that a checkpoint writes."""
    config = setup.config
    steps = config.lr_schedule.steps
    if first_step >= steps:
        return OtherWork()
    work = OtherWork(comparing=_task_comparison_s(setup, step_s))
    if not config.keeps_time:  # or else the steps make room for all that comes before the comparison
        validations = _validations(setup, first_step)
        work = work._replace(
            writing=0.0 if first_step else _spare_reference_s(setup, step_s),
            validating=validations * _forward_s(setup, config.eval_tokens or 0, step_s),
            saving=max(1, validations) * saved_bytes / Rates().disk + _FINISHING_S,  # each may be the best so far
        )
    written = [] if config.keeps_time or first_step else _written(setup)
    asked = _asked(setup, steps)
    if not (written or asked):
        return work
    job = setup.job
    costs = [stage.cost(plan.micro_batch, job.seq) for stage in job.model.stages]
    flops = [(cost.linear_flops + cost.float_flops) / (plan.micro_batch * job.seq) for cost in costs]
    token_s = sum(flops) / writing_rate(setup.model_config.shape, patience)
    sizes = flops[-1] / sum(flops), FEWEST_SLOTS if plan.on_disk else _USUAL_SLOTS
    comparing_s = sum(token_s * _tokens_worth(each, *sizes) for each in asked)
    writing_s = token_s * _tokens_worth(written, *sizes)
    return work._replace(writing=work.writing + writing_s, comparing=work.comparing + comparing_s)
