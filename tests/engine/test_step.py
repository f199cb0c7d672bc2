import itertools

import pytest
import torch
import transformers
from support import assert_same_bits, random_batch, small_job, started_engine, stored

from shoestring.engine.step import Engine
from shoestring.planning.cost_model import Choice

UPDATE = {"lr": 0.01, "decay": 0.1, "clip": 0.5}


def weights_of(engine):
    engine.flush()
    return stored(engine.store, [weight.spec for weight in engine.model.weights])


def gradients_of(engine, batch):
    outcome = engine.gradients(batch)
    return outcome, stored(engine.store, [weight.gradient for weight in engine.model.weights])


def reference_llama(config, weights):
    shape = config.shape
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            hidden_size=shape.width,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            intermediate_size=shape.ff,
            vocab_size=shape.vocab,
            tie_word_embeddings=shape.tied,
            rms_norm_eps=1e-5,
        )
    )
    assert {name for name, _ in model.named_parameters()} == weights.keys()
    model.load_state_dict(weights, strict=False)
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_steps_equal_transformers_with_autograd_and_adamw(kernel, small_tiles, tied):
    config, job = small_job(tied=tied)
    job.model.head.chunk = 16
    engine = started_engine(job)
    model = reference_llama(config, weights_of(engine))
    assert sum(p.numel() for p in model.parameters()) == config.shape.params
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    for count in (1, 2, 3):
        batch = random_batch(job, count, lengths=[20, 2, 13])  # unequal, so that a mean of means would differ
        logits = torch.cat([model(torch.from_numpy(sample.ids_S)[None]).logits[0] for sample in batch])
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch.targets))
        optimizer.zero_grad()
        loss.backward()
        gradients = gradients_of(engine, batch)[1]
        for name, theirs in model.named_parameters():
            assert (gradients[f"{name}@gradient"] - theirs.grad).abs().max() < 1e-5 * theirs.grad.abs().max(), name
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

        outcome = engine.step(batch, count=count, **UPDATE)

        assert norm > 0.5
        assert outcome == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        for name, found in weights_of(engine).items():
            # Adam divides by the gradient's size, so where that is nearly zero the update is only rounding noise.
            theirs = model.get_parameter(name)
            size = optimizer.state[theirs]["exp_avg_sq"].sqrt()
            meaningful = (size == 0) | (size > 0.01 * size.mean())
            assert meaningful.float().mean() > 0.85, name
            torch.testing.assert_close(found[meaningful], theirs.detach()[meaningful], rtol=0, atol=1e-5)
            theirs.data.copy_(found)


def test_integer_gradients_stay_within_three_percent_of_float_ones(kernel):
    jobs = [small_job(ternary=True, precision=precision)[1] for precision in ("fp32", "int")]
    (exact, expected), (rounded, found) = (gradients_of(started_engine(job), random_batch(job, 0)) for job in jobs)
    assert rounded.loss == pytest.approx(exact.loss, rel=1e-6)  # only the head rounds differently
    errors = [float((found[name] - expected[name]).norm() / expected[name].norm()) for name in expected]
    assert 1e-4 < max(errors) < 0.03


@pytest.mark.parametrize(("precision", "most"), [("int", 1e-3), ("int8", 0.05), ("bf16", 0.02)])
def test_dense_mixed_precision_stays_near_float32(kernel, small_tiles, precision, most):
    jobs = [small_job(precision=name)[1] for name in ("fp32", precision)]
    (exact, expected), (rounded, found) = (gradients_of(started_engine(job), random_batch(job, 0)) for job in jobs)
    assert rounded == pytest.approx(exact, rel=most / 4)
    errors = [float((found[name] - expected[name]).norm() / expected[name].norm()) for name in expected]
    assert most / 50 < max(errors) < most


def test_int8_leaves_the_loss_and_the_heads_gradient_as_int_has_them(kernel):
    jobs = [small_job(precision=name, tied=False)[1] for name in ("int", "int8")]
    (fine, expected), (coarse, found) = (gradients_of(started_engine(job), random_batch(job, 0)) for job in jobs)
    assert coarse.loss == fine.loss
    same = {name for name in found if torch.equal(found[name], expected[name])}
    assert same == {"lm_head.weight@gradient", "model.norm.weight@gradient"}


@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "adamw"},
        {"optimizer": "muon", "tied": False},
        {"optimizer": "muon", "precision": "int"},
        {"optimizer": "muon", "ternary": True, "precision": "int"},
        {"optimizer": "adamw", "precision": "int8"},
        {"optimizer": "adamw", "ternary": True, "precision": "int8"},
        {"optimizer": "adamw", "ternary": True, "precision": "fp32"},
        {"optimizer": "adamw", "state_bits": 8, "weight_bits": 16, "activation_bits": 8},
        {"optimizer": "galore", "rank": 32, "state_bits": 8, "tied": False},
        {"optimizer": "apollo-mini", "weight_bits": 16, "ternary": True, "precision": "int"},
        {"optimizer": "adam-mini", "state_bits": 8},
        {"optimizer": "adamw", "activation_bits": 16},
    ],
    ids=str,
)
def test_no_plan_changes_a_bit(fastest_kernel, small_tiles, tmp_path, recipe):
    def train(folder=None, **plan):
        job = small_job(**recipe)[1]
        engine = started_engine(job, folder, **plan)
        outcomes = [engine.step(random_batch(job, count), count=count, **UPDATE) for count in (1, 2)]
        outcomes.append(engine.loss(random_batch(job, 0)))
        engine.flush()
        return outcomes, stored(engine.store, job.checkpoint_specs), engine.store.disk.bytes_read

    expected, tensors, _ = train()
    plans = [
        (Choice(5, 0, 0), 0),
        (Choice(5, 2**40, 2**20), 0),
        (Choice(2, 60_000, 30_000), 9),
        (Choice(0, 0, 2**20), 25),
    ]
    for number, (choice, resident) in enumerate(plans):
        outcomes, found, bytes_read = train(tmp_path / str(number), choice=choice, resident=resident)
        assert bytes_read > 0
        assert outcomes == expected
        assert_same_bits(found, tensors)


@pytest.mark.parametrize("resident", [0, None])
def test_a_step_abandoned_midway_leaves_no_trace(tmp_path, resident):
    job = small_job()[1]
    unbroken, engine = (
        started_engine(job),
        started_engine(job, tmp_path, choice=Choice(3, 2**40, 2**20), resident=resident),
    )
    points = []
    Engine(job, unbroken.store, unbroken.plan, lambda: points.append(0)).gradients(random_batch(job, 0))
    for count in range(1, len(points) + 1, 5):
        calls = itertools.count(1)

        def check(calls=calls, count=count):
            if next(calls) == count:
                raise KeyboardInterrupt

        engine.check, batch = check, random_batch(job, count)
        with pytest.raises(KeyboardInterrupt):
            engine.step(batch, count=count, **UPDATE)
        assert engine.step(batch, count=count, **UPDATE) == unbroken.step(batch, count=count, **UPDATE)
    assert_same_bits(weights_of(engine), weights_of(unbroken))


def test_a_non_finite_gradient_is_never_applied(kernel):
    job = small_job(ternary=True, precision="int")[1]
    engine, spec = started_engine(job), job.model.body[2].weights[0].spec
    engine.store.read(spec, spec.rows)[0] = torch.inf
    before = weights_of(engine)
    assert not engine.step(random_batch(job, 0), count=1, **UPDATE).is_finite
    assert_same_bits(weights_of(engine), before)
