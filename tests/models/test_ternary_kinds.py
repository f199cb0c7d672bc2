"""Fully ternary models, and the Hadamard transform."""

import gguf
import pytest
import torch
import transformers
from support import TINY, all_on_disk, assert_same_run, job_of, random_batch, slowly, started_engine, stored, tensors_in
from support.published import our_logits

import shoestring
from shoestring import InputError
from shoestring.kernels.products import hadamard
from shoestring.models.config import ModelConfig
from shoestring.models.hf_config import to_hf_config
from shoestring.settings.presets import Shape

KINDS = [{"fully_ternary": True}, {"hadamard": 8}, {"hadamard": 4, "fully_ternary": True}]


def straight_through(x, rounded):
    return x + (rounded - x).detach()


def ternary(weight, group):
    groups = weight.view(-1, group)
    scales = groups.abs().mean(1, keepdim=True)
    return straight_through(weight, ((groups / scales).round().clamp(-1, 1) * scales).view_as(weight))


def activations(x, bits):
    step = x.abs().amax(-1, keepdim=True) / 127 if bits == 8 else x.abs().mean(-1, keepdim=True) / 7**0.5
    return straight_through(x, (x / step).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * step)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("precision", ["fp32", "int"])
def test_gradients_equal_the_formulas_in_transformers(kernel, small_tiles, kind, precision):
    shape = Shape(width=96, layers=1, heads=4, kv_heads=2, ff=160, vocab=300, tied=True)
    job = job_of(ModelConfig(shape, 8, True, **kind), 1, 8, precision=precision)
    engine, batch, fully, bits = (
        started_engine(job),
        random_batch(job, 0),
        "fully_ternary" in kind,
        kind.get("hadamard"),
    )
    leaves = {name: w.requires_grad_() for name, w in stored(engine.store, [w.spec for w in job.model.weights]).items()}
    theirs, weights = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**to_hf_config(ModelConfig(shape, 8)))),
        {**leaves},
    )
    for name, module in theirs.named_modules():
        if name.endswith("_proj") or (fully and name.endswith("embed_tokens")):
            weights[f"{name}.weight"] = ternary(leaves[f"{name}.weight"], 32 if fully else module.weight.numel())
        if name.endswith("_proj") or (fully and name == "lm_head"):
            turn = torch.eye(module.in_features)
            turn = hadamard.transform(turn) if bits and name.endswith(("o_proj", "down_proj")) else turn
            own = (bits or 8) if name != "lm_head" else 8
            module.register_forward_pre_hook(lambda _, x, turn=turn, own=own: activations(x[0] @ turn, own))
    logits = torch.func.functional_call(theirs, weights, torch.from_numpy(batch[0].ids_S)[None]).logits[0]
    (loss := torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch.targets))).backward()
    assert engine.gradients(batch).loss == pytest.approx(loss.item(), abs=1e-3)
    for name, gradient in stored(engine.store, [w.gradient for w in job.model.weights]).items():
        expected = leaves[name.partition("@")[0]].grad
        assert (gradient - expected).norm() < 0.03 * expected.norm(), name


@pytest.mark.parametrize("kind", [KINDS[0], *slowly(*KINDS[2::2])], ids=str)
def test_it_learns_resumes_and_is_given_only_to_programs_that_can_run_it(text_file, tmp_path, kind):
    settings = TINY | kind | {"steps": 30, "lr": 0.02, "eval_every": 30}
    result = shoestring.train(text_file, out=tmp_path / "a", **settings)
    with all_on_disk():
        shoestring.train(text_file, out=tmp_path / "b", **settings, stop_at=28)
    assert_same_run(shoestring.resume(tmp_path / "b").out, result.out)
    assert shoestring.load(result.out / "model").evaluate(text_file, eval_tokens=999).loss < 4.5
    assert torch.equal(*(our_logits(shoestring.load(path), [1, 2, 3]) for path in (result.out, result.out / "model")))
    with pytest.raises(ValueError, match="shoestring_llama"):
        transformers.AutoModelForCausalLM.from_pretrained(result.out / "model")
    for form in ("hf", "gguf")[: 1 + ("hadamard" in kind)]:
        with pytest.raises(InputError, match=r"Hadamard|one for each group"):
            shoestring.export_model(result.out, format=form, out=tmp_path / form)


def test_gguf_holds_every_matrix_of_a_fully_ternary_model_in_two_bits(text_file, tmp_path):
    sizes = {"width": 256, "ff": 512, "layers": 1, "steps": 1, "eval_every": 0}
    run = shoestring.train(text_file, out=tmp_path / "run", **TINY | sizes, fully_ternary=True).out
    reader = gguf.GGUFReader(shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf").path)
    matrices, weights = {t.name: t for t in reader.tensors if len(t.shape) == 2}, tensors_in(run / "model")
    assert {tensor.tensor_type.name for tensor in matrices.values()} == {"TQ2_0"}
    for theirs, ours in (("token_embd", "model.embed_tokens"), ("blk.0.ffn_down", "model.layers.0.mlp.down_proj")):
        found = gguf.dequantize(matrices[f"{theirs}.weight"].data, gguf.GGMLQuantizationType.TQ2_0)
        torch.testing.assert_close(torch.from_numpy(found), ternary(weights[f"{ours}.weight"], 256), rtol=1e-3, atol=0)


def test_generating_reads_ternary_matrices_once_and_keeps_no_floats_of_them(text_file, tmp_path):
    model = shoestring.load(shoestring.train(text_file, out=tmp_path / "run", **TINY, ternary=True, steps=2).out)
    store, first = model._runner.store, model.generate("The cat", max_tokens=1, temperature=0)
    read = store.disk.bytes_read
    assert model.generate("The cat", max_tokens=9, temperature=0).startswith(first)
    assert store.disk.bytes_read == read
    assert [name for name, tensor in store._held.items() if tensor.ndim == 2] == ["model.embed_tokens.weight"]
