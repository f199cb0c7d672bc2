"""The optimizers in other people's loops."""

import copy

import pytest
import torch
import transformers
from support import assert_same_bits
from support.published import publish
from torch import nn

from shoestring import optim

each_rule = pytest.mark.parametrize("rule", [getattr(optim, name) for name in optim.__all__], ids=optim.__all__)


class Mixed(nn.Module):
    """Tensors of every rank, one of them not contiguous, and a sparse gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.gain = nn.Embedding(20, 72, sparse=True), nn.Parameter(torch.tensor(1.0))
        self.conv = nn.Conv2d(8, 64, 3).to(memory_format=torch.channels_last)
        self.wide, self.head, self.unused = nn.Linear(64, 96), nn.Linear(96, 5), nn.Parameter(torch.ones(2, 2))

    def forward(self):
        x = self.conv(self.embed(torch.arange(20)).view(20, 8, 3, 3)).flatten(1)
        return nn.functional.cross_entropy(self.head(self.wide(x * self.gain).tanh()).float(), torch.arange(20) % 5)


def train(model, optimizer, steps, scheduler=None):
    def closure():
        optimizer.zero_grad()
        (loss := model()).backward()
        return loss

    losses = []
    for _ in range(steps):
        losses.append(optimizer.step(closure).item())
        if scheduler:
            scheduler.step()
    return losses


def flat(model):
    return {name: tensor.flatten() for name, tensor in model.state_dict().items()}


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_model_learns_and_resumes_bit_for_bit(tmp_path, rule, dtype):
    model = Mixed().to(dtype)
    optimizer = rule(model.named_parameters(), lr=0.01, state_bits=8)
    first = train(model, optimizer, 3)[0]
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    twin = copy.deepcopy(model)
    resumed = rule(twin.named_parameters())
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    losses = train(model, optimizer, 12)
    assert train(twin, resumed, 12) == losses
    assert losses[-1] < 0.3 * first
    assert_same_bits(flat(twin), flat(model))
    assert [name for name, p in Mixed().to(dtype).named_parameters() if torch.equal(p, model.get_parameter(name))] == [
        "unused"
    ]


def test_groups_and_schedulers_act_as_in_torch():
    def run(rule):
        model = Mixed()
        model.embed.sparse = False
        groups = [
            {"params": model.conv.parameters(), "lr": 0.03, "weight_decay": 0.5},
            {"params": [*model.wide.parameters(), model.gain]},
        ]
        optimizer = rule(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4)
        return train(model, optimizer, 8, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.03, 0.01], 8))

    assert run(optim.AdamW) == pytest.approx(run(torch.optim.AdamW), rel=1e-4)


def test_it_reports_what_falls_back_and_what_its_state_takes():
    model = Mixed()
    named = dict(model.named_parameters())
    groups = [{"params": [("conv.weight", named.pop("conv.weight"))], "adamw": True}, {"params": named.items()}]
    train(model, optimizer := optim.Muon(groups), 1)
    assert set(dict(model.named_parameters())) - set(optimizer.fallbacks()) == {"wide.weight", "unused"}
    assert "embedding" in optimizer.fallbacks()["embed.weight"]
    assert optimizer.state_bytes() == 8 * (sum(p.numel() for p in model.parameters()) - 4) - 4 * 64 * 96


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_bits": 4}, "32 or 8"),
        ({"rank": 0}, "rank must"),
        ({"lr": -1}, "lr must"),
        ({"rnak": 2}, "no option 'rnak'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optim.GaLore(Mixed().parameters(), **options)


def test_state_of_another_shape_is_refused():
    model = Mixed()
    train(model, optimizer := optim.GaLore(model.parameters(), rank=2), 1)
    optimizer.param_groups[0]["rank"] = 3
    with pytest.raises(ValueError, match="another rule, rank or state_bits"):
        train(model, optimizer, 1)


def test_the_trainer_of_transformers_uses_it_and_resumes(tmp_path):
    def run(name, resume=None):
        model, data = (
            publish(tmp_path / "base"),
            [{"input_ids": [n, 5, 6, 7], "labels": [n, 5, 6, 7]} for n in range(8)],
        )
        options = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "use_cpu": True, "report_to": "none"}
        optimizer = optim.Apollo(model.named_parameters(), lr=0.02, rank=4, state_bits=8)
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path / name, **options),
            train_dataset=data,
            optimizers=(optimizer, None),
        )
        trainer.train(resume)
        return model.state_dict(), [row["loss"] for row in trainer.state.log_history if "loss" in row]

    expected, losses = run("a")
    assert losses[-1] < 0.7 * losses[0]
    assert_same_bits(run("b", str(tmp_path / "a/checkpoint-3"))[0], expected)
