"""`--sync-every`, beside DiLoCo written out with transformers and torch's own optimizers."""

import copy

import pytest
import torch
import transformers
from support import TINY, assert_same_run, flags, metrics, tensors_in
from support.launching import together
from support.published import AS_WRITTEN, FAQ, publish, write_faq

from shoestring.data.sampling.batches import shuffled
from shoestring.distributed.local_steps import FADING_SHARE, OUTER_LR, OUTER_MOMENTUM


def answer_loss(model, tokenizer, question, answer):
    turn = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor(tokenizer.encode(prompt + answer + "<|im_end|>"))
    start = len(tokenizer.encode(prompt))
    return torch.nn.functional.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none")


def test_two_processes_take_dilocos_steps(tmp_path):
    publish(tmp_path / "base")
    faq = write_faq(tmp_path / "faq.csv")
    settings = {
        "model": tmp_path / "base",
        "batch": 2,
        "steps": 5,
        "precision": "fp32",
        "lr": 0.003,
        "clip": 0,
    } | AS_WRITTEN
    settings |= {"schedule": "constant", "warmup": 0, "sync_every": 2, "compression": "bf16", "eval_every": 0}
    assert together(2, "train", faq, *flags(settings), "--out", tmp_path / "run") == [0, 0]

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    first = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="float32")
    synced, *models = (copy.deepcopy(first) for _ in range(3))
    inner = [torch.optim.AdamW(each.parameters(), 0.003, (0.9, 0.95), weight_decay=0) for each in models]
    outer = torch.optim.SGD(synced.parameters(), OUTER_LR, OUTER_MOMENTUM, nesterov=True)
    pairs = list(FAQ.items())
    losses = []
    for step in range(1, 6):
        places = (divmod(2 * step - 2 + rank, len(pairs)) for rank in range(2))
        examples = [pairs[shuffled(index, len(pairs), 0, epoch, 0)[0]] for epoch, index in places]
        terms = [answer_loss(model, tokenizer, *example) for model, example in zip(models, examples, strict=True)]
        loss = torch.cat(terms).mean()
        loss.backward()
        losses.append(loss.item())
        for optimizer in inner:
            optimizer.step()
            optimizer.zero_grad()
        if step in (2, 4, 5):
            means = [(a + b).detach() / 2 for a, b in zip(*(each.parameters() for each in models), strict=True)]
            for weight, mean in zip(synced.parameters(), means, strict=True):
                weight.grad = weight.detach() - mean
            outer.step()
            for weight, mean in zip(synced.parameters(), means, strict=True):
                weight.data.lerp_(mean, max(0, 1 - (5 - step) / (5 * FADING_SHARE)))
            for model in models:
                model.load_state_dict(synced.state_dict())

    assert [row["loss"] for row in metrics(tmp_path / "run")] == pytest.approx(losses, abs=2e-3)
    found = tensors_in(tmp_path / "run/checkpoints/step-000005")
    for name, weight in synced.named_parameters():
        assert (found[name] - weight).norm() < 0.02 * (weight - first.get_parameter(name)).norm()
        assert torch.equal(found[name], found[f"{name}@process-1-of-2"])


@pytest.mark.slow
def test_a_run_that_stops_between_exchanges_ends_on_the_same_bits(command, text_file, tmp_path):
    arguments = ["train", text_file, *flags(TINY), "--steps", 10, "--sync-every", 4, "--eval-every", 3, "--out"]
    code, _, err = command(*arguments, tmp_path / "one")
    assert (code, "--sync-every has no effect in one process" in err) == (2, True)
    assert together(2, *arguments, tmp_path / "whole") == [0, 0]
    assert together(2, *arguments, tmp_path / "run", "--stop-at", 2) == [75, 75]
    assert together(2, *arguments, tmp_path / "run", "--stop-at", 6, on_disk=True) == [75, 75]
    assert together(2, *arguments, tmp_path / "run") == [0, 0]
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_any_number_of_processes_can_continue_it(command, text_file, tmp_path):
    arguments = ["train", text_file, *flags(TINY), "--steps", 9, "--sync-every", 2, "--out", tmp_path / "run"]
    assert together(2, *arguments, "--stop-at", 3) == [75, 75]
    code, _, err = command(*arguments, "--stop-at", 5)
    assert (code, "go on from the leader's weights" in err) == (75, True)
    assert together(3, *arguments) == [0, 0, 0]
