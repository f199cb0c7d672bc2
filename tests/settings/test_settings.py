import pytest
import torch
import transformers
from support.configs import resolved

from shoestring import InputError
from shoestring.runs.config_file import gather
from shoestring.settings.presets import PRESETS
from shoestring.settings.schema import Settings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("memory", "700MB", 700_000_000),
        ("memory", "1.9 gb", 1_900_000_000),
        ("memory", "2GiB", 2**31),
        ("tokens", "1.5M", 1_500_000),
        ("tokens", "2e9", 2 * 10**9),
        ("save_every", "50", 50),
        ("save_every", "1h30m", "1h30m"),
    ],
)
def test_values_are_read_as_people_write_them(name, text, value):
    assert getattr(Settings.parse({name: text}), name) == value


@pytest.mark.parametrize(("name", "millions"), [("135m", 134.5), ("1b", 1100.0), ("7b", 6738.4)])
def test_presets_have_the_sizes_of_the_models_they_follow(name, millions):
    assert round(PRESETS[name].shape.params / 1e6, 1) == millions  # SmolLM2, TinyLlama, Llama 2


def test_flags_beat_the_file_even_under_another_name(tmp_path):
    (tmp_path / "a.toml").write_text('steps = 10\nlr = 0.1\nmicro-batch = 2\ndata = "a.txt"', encoding="utf-8-sig")
    found = gather({"epochs": 2, "lr": 0.2, "seed": None}, tmp_path / "a.toml")
    assert found.given() == {"data": ("a.txt",), "epochs": 2, "lr": 0.2, "micro_batch": 2}


def test_an_unknown_name_suggests_the_nearest(tmp_path):
    (tmp_path / "a.toml").write_text("wieght_decay = 0")
    with pytest.raises(InputError, match=r"(?s)a\.toml.*'wieght_decay'.*'weight_decay'"):
        gather({}, tmp_path / "a.toml")


def test_muon_is_the_default_only_where_it_is_cheap():
    assert [resolved(model=name).optimizer for name in ("1m", "6m", "30m", "1b")] == ["muon"] * 3 + ["adamw"]
    assert resolved(model="30m", batch=8).optimizer == "adamw"


def test_the_default_rate_follows_optimizer_size_and_ternary():
    base = resolved(model="6m", optimizer="adamw").lr
    assert resolved(model="1b", optimizer="adamw").lr < base
    assert resolved(model="6m", optimizer="adamw", ternary=True).lr > base
    assert resolved(model="6m", optimizer="muon").lr > base


@pytest.mark.parametrize(
    ("kind", "theirs", "options"),
    [
        ("cosine", "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("linear", "polynomial", {"lr_end": 0.1}),
        ("constant", "constant_with_warmup", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 10, "min_lr_ratio": 0.1, "decay_type": "linear"}),
    ],
)
def test_schedules_equal_those_of_transformers(kind, theirs, options):
    schedule = resolved(lr=1, warmup=10, schedule=kind, steps=60).lr_schedule
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    expected = transformers.get_scheduler(theirs, optimizer, 10, 60, options).lr_lambdas[0]
    rates = [schedule.lr_at(step) for step in range(1, 61)]
    assert rates[:10] == pytest.approx([step / 10 for step in range(1, 11)])  # their wsd alone warms up from the floor
    assert rates[10:] == pytest.approx([expected(step) for step in range(11, 61)])


def test_ternary_weights_stop_decaying_for_the_last_third():
    schedule = resolved(ternary=True, steps=90).lr_schedule
    assert (schedule.decay_at(60), schedule.decay_at(61)) == (0.1, 0)
    assert resolved(steps=90).lr_schedule.decay_at(90) == 0.1
