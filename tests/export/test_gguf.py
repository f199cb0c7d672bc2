"""Read back with the gguf package. tests/export/test_llama_cpp.py runs the files."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from support import TINY, tensors_in
from support.published import AS_WRITTEN, publish, write_faq

import shoestring


@pytest.fixture(scope="module")
def ternary(text_file, tmp_path_factory):
    """Its MLP's output matrix has rows that the ternary types cannot hold."""
    settings = TINY | {"width": 256, "layers": 1, "ff": 96, "ternary": True, "steps": 2}
    return shoestring.train(text_file, out=tmp_path_factory.mktemp("ternary") / "run", **settings).out


@pytest.mark.parametrize("quant", ["tq2_0", "TQ1_0", "f32"])
def test_ternary_weights_are_written_as_training_rounded_them(ternary, tmp_path, caplog, quant):
    path = shoestring.export_model(ternary, format="gguf", out=tmp_path / "a.gguf", quant=quant).path
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weight, found = tensors_in(ternary / "model")["model.layers.0.mlp.up_proj.weight"], tensors["blk.0.ffn_up.weight"]
    expected = (weight / weight.abs().mean()).round().clamp(-1, 1) * weight.abs().mean()
    assert found.tensor_type.name == quant.upper()
    np.testing.assert_allclose(gguf.dequantize(found.data, found.tensor_type), expected, rtol=1e-3)
    assert ("1 tensor with rows of 96 stay" in caplog.text) == (quant != "f32")


def test_a_width_that_rules_out_a_type_is_named(text_file, tmp_path):
    run = shoestring.train(text_file, out=tmp_path / "run", **TINY, ternary=True, steps=1).out
    with pytest.raises(shoestring.InputError, match="divide by 256, and this model's are 32 and 48"):
        shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf", quant="tq2_0")
    assert shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf").quant == "f16"


def test_transformers_reads_the_same_weights_back_from_a_gguf(tmp_path):
    expected = publish(tmp_path / "base", "llama").state_dict()
    shoestring.export_model(tmp_path / "base", format="gguf", out=tmp_path / "a.gguf", quant="f32")
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="a.gguf").state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_adapter_of_gpt2_whose_matrices_are_transposed_adds_up_to_the_merged_file(tmp_path):
    def tensors(model, name, **options):
        path = shoestring.export_model(model, format="gguf", quant="f32", out=tmp_path / name, **options).path
        return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}

    publish(tmp_path / "base", "gpt2")
    settings = {
        "model": tmp_path / "base",
        "lora": 4,
        "lora_alpha": 4,
        "steps": 2,
        "lr": 0.05,
        "eval_every": 0,
    } | AS_WRITTEN
    run = shoestring.train(write_faq(tmp_path / "faq.csv"), out=tmp_path / "run", **settings).out
    factors = tensors(run, "adapter", adapter=True)
    name = "blk.0.ffn_up.weight"
    change = tensors(run, "merged")[name] - tensors(tmp_path / "base", "untuned")[name]
    np.testing.assert_allclose(factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"], change, atol=1e-6)
