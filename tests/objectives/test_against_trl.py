"""The second step of a run, when the model has left its reference, beside TRL's trainers on the same batch."""

import json
import runpy
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl
from support import metrics, stored, tensors_in
from support.published import CHATML, FAQ, asking, byte_level_tokenizer, opened, publish

import shoestring
from shoestring.engine.step import Engine
from shoestring.tasks.rewards import GRPOTask

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
REWARD = """
def vowels(prompts, completions, bonus, **kwargs):
    assert prompts[0][0]["role"] == "user"
    return [sum(map(each[0]["content"].count, "aeiou")) * factor for each, factor in zip(completions, bonus)]
"""


def saying(text):
    return [{"role": "assistant", "content": text}]


PAIRS = [{"prompt": asking(q), "chosen": saying(a), "rejected": saying(q[4:] + " No.")} for q, a in FAQ.items()]
# With two records, TRL's mismatched answers are ours.
RATED = [{"prompt": asking(q), "completion": saying(a), "label": n == 0} for n, (q, a) in enumerate(FAQ.items())][:2]
PROMPTS = [{"prompt": asking(question), "bonus": bonus} for bonus, question in enumerate(FAQ)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    # TRL would also learn the newline that follows the end token.
    tokenizer = byte_level_tokenizer(CHATML.replace("<|im_end|>\\n", "<|im_end|>"))
    tokenizer.eos_token, tokenizer.pad_token = "<|im_end|>", "<|endoftext|>"
    publish(folder := tmp_path_factory.mktemp("base"), tokenizer=tokenizer)
    return folder


def second_step(base, folder, rows, **settings):
    """The model before it, and its loss and gradients."""
    gradients, update = {}, Engine.update

    def noting(engine, *arguments, **more):
        gradients.update(stored(engine.store, [weight.gradient for weight in engine.model.trained]))
        update(engine, *arguments, **more)

    settings["replay"] = 0
    settings |= {"batch": len(rows), "steps": 2, "lr": 0.002, "save_every": 1, "eval_every": 0, "precision": "fp32"}
    with mock.patch.object(Engine, "update", noting):
        run = shoestring.train(rows, model=base, out=folder / "run", micro_batch=1, **settings).out
    model = opened(base)
    weights = {k: v for k, v in tensors_in(run / "checkpoints/step-000001").items() if "@" not in k}
    model.load_state_dict(weights, strict=False)
    return model, metrics(run)[-1], {name.removesuffix("@gradient"): value for name, value in gradients.items()}


def trainer_of(kind, config, base, folder, model, rows, size, arguments=None, **more):
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []} | (arguments or {})
    return kind(
        model,
        args=config(str(folder / "trl"), per_device_train_batch_size=size, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        **more,
    )


def assert_same_step(trainer, row, gradients):
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    with torch.compiler.set_stance("force_eager"):
        (loss := trainer.compute_loss(trainer.model, batch)).backward()
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    for name, parameter in trainer.model.named_parameters():
        assert (gradients[name] - parameter.grad).norm() < 2e-3 * parameter.grad.norm(), name


@pytest.mark.parametrize(("ours", "theirs"), [({"sft_weight": 0}, {}), ({}, {"loss_type": ["sigmoid", "sft"]})])
def test_dpo(base, tmp_path, ours, theirs):
    model, row, gradients = second_step(base, tmp_path, PAIRS, beta=0.3, **ours)
    arguments = base, tmp_path, model, PAIRS, 4, {"beta": 0.3} | theirs
    trainer = trainer_of(trl.DPOTrainer, trl.DPOConfig, *arguments, ref_model=opened(base))
    assert_same_step(trainer, row, gradients)
    theirs = trainer._metrics["train"]
    for name, key in {"reward": "chosen", "margin": "margins", "accuracy": "accuracies"}.items():
        assert row[name] == pytest.approx(theirs[f"rewards/{key}"][0], rel=1e-3)


def test_orpo(base, tmp_path):
    from trl.experimental import orpo

    model, row, gradients = second_step(base, tmp_path, PAIRS, objective="orpo", beta=0.5)
    arguments = base, tmp_path, model, PAIRS, 4, {"beta": 0.5, "remove_unused_columns": False}
    assert_same_step(trainer_of(orpo.ORPOTrainer, orpo.ORPOConfig, *arguments), row, gradients)


@pytest.mark.parametrize("all_good", [False, True])
def test_kto(base, tmp_path, all_good):
    rows = [row | {"label": all_good or row["label"]} for row in RATED]
    model, row, gradients = second_step(base, tmp_path, rows, objective="kto", sft_weight=0)
    trainer = trainer_of(trl.KTOTrainer, trl.KTOConfig, base, tmp_path, model, rows, 2, ref_model=opened(base))
    assert_same_step(trainer, row, gradients)
    assert row["distance"] == pytest.approx(trainer._metrics["train"]["kl"][0], rel=1e-3)
    assert (row["distance"] > 0) == all_good  # with a bad answer the estimate is negative, and is clamped


def test_grpo(base, tmp_path):
    (file := tmp_path / "reward.py").write_text(REWARD)
    answers, answer = {}, GRPOTask.rollouts

    def noting(task, prompts, model, group, temperature):
        groups = answer(task, prompts, model, group, temperature)
        for prompt, own in zip(prompts, groups, strict=True):
            ids = [each.sample.targets_S[len(prompt.ids_S) - 1 :].tolist() for each in own]
            answers[json.loads(prompt.extras["record"])["messages"][0]["content"]] = prompt.ids_S.tolist(), ids
        return groups

    def rollout(prompts, _trainer):
        groups = [answers[prompt[0]["content"]] for prompt in prompts]
        ids = [group[1][number % 3] for number, group in enumerate(groups)]
        return {"prompt_ids": [group[0] for group in groups], "completion_ids": ids, "logprobs": None}

    with mock.patch.object(GRPOTask, "rollouts", noting):
        settings = {"objective": "grpo", "reward": f"{file}:vowels", "group": 3, "max_tokens": 12}
        model, row, gradients = second_step(base, tmp_path, PROMPTS, **settings)
    arguments = base, tmp_path, model, PROMPTS, 12, {"num_generations": 3, "max_completion_length": 12}
    reward = runpy.run_path(str(file))["vowels"]
    trainer = trainer_of(trl.GRPOTrainer, trl.GRPOConfig, *arguments, reward_funcs=reward, rollout_func=rollout)
    assert_same_step(trainer, row, gradients)
    assert row["reward"] == pytest.approx(trainer._metrics["train"]["reward"][0])
