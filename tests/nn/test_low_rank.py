"""Factors in the engine and in users' own modules."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, job_of, random_batch, small_job, started_engine, stored
from torch import nn

from shoestring import nn as ours
from shoestring import optim
from shoestring.models.hf_config import to_hf_config
from shoestring.planning.cost_model import Choice
from shoestring.settings.growth.model_shape import Factors

IDS = torch.arange(40).view(2, 20)


@pytest.mark.parametrize(("precision", "share"), [("fp32", 0.0), ("fp32", 0.1), ("int", 0.1)])
def test_gradients_equal_autograd_through_the_dense_matrix(kernel, small_tiles, tmp_path, precision, share):
    config = replace(small_job()[0], factors=Factors(9, share, seed=3))
    job = job_of(config, 3, 20, precision=precision)
    engines = started_engine(job), started_engine(job, tmp_path, choice=Choice(5, 0, 0), resident=0)
    for engine in engines:
        for weight in (w for w in job.model.weights if w.role == "sparse"):
            replace(weight, std=0.05).initialise(engine.store, seed=2)
    leaves = stored(engines[0].store, [weight.spec for weight in job.model.weights])
    dense = {name: tensor.requires_grad_() for name, tensor in leaves.items()}
    for each in job.model.factored:
        u, s, v = (dense.pop(weight.spec.name) for weight in each.triple)
        matrix = u @ torch.diag(s) @ v
        if each.sparse:
            matrix = matrix.scatter_add(1, each.places().long(), dense.pop(each.sparse.spec.name))
        dense[each.matrix.spec.name] = matrix
    theirs, batch = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**to_hf_config(config))),
        random_batch(job, 0),
    )
    ids = torch.stack([torch.from_numpy(sample.ids_S) for sample in batch])
    logits = torch.func.functional_call(theirs, dense, ids).logits
    (loss := nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets))).backward()

    assert [engine.gradients(batch).loss for engine in engines] == pytest.approx(2 * [loss.item()], abs=1e-4)
    in_ram, on_disk = (stored(engine.store, [w.gradient for w in job.model.weights]) for engine in engines)
    assert_same_bits(on_disk, in_ram)
    for name, leaf in leaves.items():
        assert (in_ram[f"{name}@gradient"] - leaf.grad).norm() < (
            5e-3 if precision == "int" else 1e-4
        ) * leaf.grad.norm()


@given(st.integers(1, 70), st.integers(1, 70), st.floats(0.01, 0.5), st.integers(1, 200))
def test_the_layer_equals_its_dense_weight(inputs, outputs, share, tokens):
    layer = ours.LowRankLinear(inputs, outputs, min(inputs, outputs, 3), sparse=share)
    nn.init.normal_(layer.sparse)
    assert all(len(set(row)) == len(row) for row in layer.places.tolist())
    x, dy = torch.randn(2, tokens, inputs, requires_grad=True), torch.randn(2, tokens, outputs)
    results = layer(x), nn.functional.linear(x, layer.dense(), layer.bias)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(y, [x, *layer.parameters()], dy) for y in results)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def llama(width=32, layers=2, **more):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 2 * width, "vocab_size": 50}
    heads = {"num_attention_heads": width // 8, "num_key_value_heads": width // 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | more, initializer_range=0.1))


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(IDS, labels=IDS).loss).backward()
        optimizer.step()
    assert {*model.parameters()} == {p for group in optimizer.param_groups for p in group["params"]}
    return loss.item()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim.Muon])
def test_a_model_goes_through_every_operation_with_its_function_and_its_optimizer(tmp_path, kind):
    torch.manual_seed(0)
    model = llama(tie_word_embeddings=True, attention_bias=True)
    optimizer, large = (
        kind(model.named_parameters(), lr=1e-3),
        llama(48, 3, tie_word_embeddings=True, attention_bias=True),
    )
    operations = [
        lambda: ours.grow(model, large, optimizer=optimizer),
        lambda: ours.factorize(large, 99, sparse=0.1, optimizer=optimizer),
        lambda: ours.refactorize(large, optimizer=optimizer),
        lambda: ours.densify(large, optimizer=optimizer),
    ]
    losses = [train(model, optimizer, 3)]
    for operation in operations:
        before = model(IDS).logits
        operation()
        torch.testing.assert_close((model := large)(IDS).logits, before, rtol=0, atol=1e-4)
        losses.append(train(model, optimizer, 3))
    assert losses == sorted(losses, reverse=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight[:, 32:].norm(dim=0).min() > 0
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_tied_linears_stay_tied_and_the_saving_is_as_estimated():
    model = nn.Sequential(nn.Embedding(9, 40), nn.Linear(40, 40), nn.Linear(40, 40), nn.Linear(40, 9))
    model[2].weight, model[3].weight = model[1].weight, model[0].weight
    before, saving = sum(p.nbytes for p in model.parameters()), ours.memory_saved(model, 5, bytes_per_parameter=4)
    spectrum = torch.linalg.svdvals(model[1].weight.detach())
    assert ours.factorize(model, 5) == pytest.approx(
        dict.fromkeys("12", float(spectrum[5:].norm() / spectrum.norm())), abs=1e-4
    )
    assert before - sum(p.nbytes for p in model.parameters()) == saving > 0
    ours.set_rank(model, 7)
    assert (model[1].U is model[2].U, model[1].bias is model[2].bias, model[2].rank) == (True, False, 7)
    ours.densify(model)
    assert (model[2].weight is model[1].weight, model[3].weight is model[0].weight) == (True, True)


def test_a_first_moment_is_carried_to_the_gradient_of_the_new_factors():
    torch.manual_seed(0)
    layer, x = ours.LowRankLinear(12, 9, 4), torch.randn(5, 12)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0)
    layer(x).square().sum().backward()
    optimizer.step()
    ours.refactorize(layer, optimizer=optimizer)
    layer(x).square().sum().backward()
    torch.testing.assert_close(layer.S.detach(), torch.linalg.svdvals(layer.dense().detach())[:4])
    for factor in (layer.U, layer.V):
        torch.testing.assert_close(optimizer.state[factor]["exp_avg"], 0.1 * factor.grad, rtol=1e-3, atol=1e-5)

    old, dense = copy.deepcopy(optimizer.state[layer.U]), layer.dense()
    ours.set_rank(layer, 6, optimizer=optimizer)
    new = optimizer.state[layer.U]
    assert (torch.equal(new["exp_avg"][:, :4], old["exp_avg"]), new["step"]) == (True, 1)
    assert new["exp_avg_sq"][:, 4:].min() > 0 == new["exp_avg"][:, 4:].abs().max()
    assert 0 < (layer.dense() - dense).norm() < 0.02 * dense.norm()
    ours.set_rank(layer, 2, optimizer=optimizer)
    assert (layer.dense() - dense).norm().item() == pytest.approx(
        torch.linalg.svdvals(dense)[2:].norm().item(), rel=0.01
    )


def test_what_would_change_the_function_or_lose_state_is_refused():
    model = llama()
    with pytest.raises(ValueError, match="head_dim must stay"):
        ours.grow(model, llama(64, num_attention_heads=4, num_key_value_heads=2))
    with pytest.raises(ValueError, match="no room"):
        ours.grow(model, llama(16))
    with pytest.raises(ValueError, match="no layer named 'out'"):
        ours.grow(model, llama(48), writers=["out"])
    with pytest.raises(ValueError, match="not an RMSNorm"):
        ours.grow(*(nn.Sequential(nn.LayerNorm(width)) for width in (4, 8)), writers=[])
    train(model, optimizer := optim.GaLore(model.named_parameters(), rank=4), 1)
    with pytest.raises(ValueError, match="does not lie as its parameter"):
        ours.grow(model, llama(48), optimizer=optimizer)
