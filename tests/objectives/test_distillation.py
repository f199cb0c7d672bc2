"""Distillation."""

import shutil

import pytest
import torch
from support import TINY, all_on_disk, assert_same_run, flags, metrics, random_batch, started_engine, stored, tensors_in
from support.launching import together
from support.published import publish
from torch.nn import functional

import shoestring
from shoestring import InputError
from shoestring.models.build import build_model
from shoestring.models.saved import describe
from shoestring.objectives.distillation import Distillation
from shoestring.planning.cost_model import Choice
from shoestring.planning.plan import Job
from shoestring.settings.run_config import OptimizerConfig

STUDENT = TINY | {"width": 16, "layers": 1, "vocab": 512, "lr": 0.01}


def test_gradients_equal_autograd_on_the_published_loss(kernel, small_tiles, tmp_path):
    student, teacher = publish(tmp_path / "a", "llama"), publish(tmp_path / "b", "gpt2")
    own, other = (describe(tmp_path / name, "")[0] for name in "ab")
    model = build_model(own)
    objective = Distillation(build_model(other, prefix="teacher."), 2.0, 0.3)
    batch = random_batch(job := Job(model, OptimizerConfig("adamw"), 3, 40, objective=objective), 0)
    ids, targets = torch.stack([torch.from_numpy(sample.ids_S) for sample in batch]), torch.from_numpy(batch.targets)
    ours, theirs = student(ids).logits.flatten(0, 1), teacher(ids).logits.flatten(0, 1).detach()
    soft = functional.kl_div((ours / 2).log_softmax(1), (theirs / 2).softmax(1), reduction="batchmean")
    (0.7 * (hard := functional.cross_entropy(ours, targets)) + 0.3 * 2**2 * soft).backward()
    named = dict(student.named_parameters()) | {f"teacher.{name}": p for name, p in teacher.named_parameters()}
    for plan in ({}, {"choice": Choice(len(job.stages) - 1, 0, 0), "resident": 0}):
        engine = started_engine(job, tmp_path / "scratch", **plan)
        for weight in job.weights:
            engine.store.put(weight.spec.name, named[weight.spec.name].detach().clone())
        assert engine.gradients(batch).loss == pytest.approx(hard.item(), abs=1e-5)
        expected = {f"{name}@gradient": parameter.grad for name, parameter in student.named_parameters()}
        torch.testing.assert_close(
            stored(engine.store, [w.gradient for w in model.trained]), expected, rtol=1e-3, atol=1e-5
        )
        assert engine.loss(batch) / len(targets) == pytest.approx(hard.item(), abs=1e-5)


def test_a_student_learns_from_the_teacher_alone_and_resumes_without_it(trained, text_file, tmp_path):
    teacher = shutil.copytree(trained / "model", tmp_path / "teacher")
    settings = STUDENT | {"teacher": teacher, "teacher_weight": 1, "steps": 24, "grow": "9: width 32", "probe": "The"}
    whole = shoestring.train(text_file, out=tmp_path / "a", **settings)
    assert whole.val_loss < metrics(whole.out)[0]["loss"] - 1
    assert not any("teacher" in name for name in tensors_in(whole.out / "model"))
    shoestring.train(text_file, out=tmp_path / "b", **settings, stop_at=20)
    shutil.rmtree(tmp_path / "b/teacher")
    shoestring.resume(tmp_path / "b", stop_at=22)
    shutil.rmtree(teacher)
    with all_on_disk():
        assert_same_run(shoestring.train(text_file, out=tmp_path / "b", **settings).out, whole.out)


def test_two_processes_are_taught_as_one(trained, text_file, tmp_path):
    settings = {"model": trained, "teacher": trained, "lora": 2, "steps": 3, "eval_every": 0, "precision": "fp32"}
    assert together(2, "train", text_file, *flags(settings), "--out", tmp_path / "a") == [0, 0]
    alone = shoestring.train(text_file, out=tmp_path / "b", **settings).out
    assert [row["grad_norm"] for row in metrics(tmp_path / "a")] == pytest.approx(
        [row["grad_norm"] for row in metrics(alone)], rel=1e-3
    )


def test_another_tokenizer_is_refused(trained, text_file, tmp_path):
    publish(tmp_path / "other")
    for settings in ({"model": tmp_path / "other"}, STUDENT | {"tokenizer": "bytes"}, STUDENT | {"tokenizer": "bpe"}):
        with pytest.raises(InputError, match="another tokenizer"):
            shoestring.train(text_file, out=tmp_path / "run", teacher=trained, **settings)
