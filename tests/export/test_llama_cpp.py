"""Exports, run by llama.cpp itself."""

import gguf
import pytest
from support import TINY, llama_cpp, prose
from support.published import (
    AS_WRITTEN,
    FAQ,
    VARIANTS,
    byte_level_tokenizer,
    publish,
    sentencepiece_tokenizer,
    write_faq,
)

import shoestring

pytestmark = pytest.mark.slow
AWKWARD = "It's 12345 o'clock.\n\n\n  สวัสดีครับ ที่นี่ नमस्ते दुनिया 🙂👩‍👩‍👧 naïve\tnaïve <|endoftext|> ¿Qué?  \r\nend"


def exported(model, tmp_path, quant):
    return shoestring.export_model(model, format="gguf", out=tmp_path / f"{quant}.gguf", quant=quant).path


def assert_same_ids(model, path, tmp_path):
    text, tokenizer = prose(500, seed=4) + AWKWARD, shoestring.load(model)._tokenizer
    (tmp_path / "ids.txt").write_bytes(text.encode())
    assert llama_cpp.token_ids(path, tmp_path / "ids.txt") == tokenizer.start + tokenizer.encode(text)


def perplexities(model, path, text):
    return llama_cpp.perplexity(path, text, 128, 4), llama_cpp.our_perplexity(model, text, 128, 4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_has_the_same_perplexity(text_file, tmp_path, variant):
    publish(
        tmp_path / "base", variant, tokenizer=sentencepiece_tokenizer(None) if variant == "mistral" else None, noise=0.3
    )
    path = exported(tmp_path / "base", tmp_path, "f32")
    assert_same_ids(tmp_path / "base", path, tmp_path)
    theirs, ours = perplexities(tmp_path / "base", path, text_file)
    assert theirs == pytest.approx(ours, rel=2e-3)


@pytest.mark.parametrize(
    ("settings", "tolerances"),
    [
        ({}, {"f16": 0.01, "q8_0": 0.01}),
        ({"tokenizer": "bytes"}, {"f16": 0.01}),
        ({"ternary": True}, {"tq2_0": 0.03, "tq1_0": 0.03, "f16": 0.03}),
    ],
    ids=str,
)
def test_a_model_from_scratch_has_the_same_ids_and_perplexity(tmp_path, settings, tolerances):
    (text := tmp_path / "a.txt").write_text("".join(prose(300, seed) + AWKWARD for seed in range(60)), encoding="utf-8")
    sizes = TINY | {"width": 256, "heads": 8, "ff": 256, "vocab": 512, "seq": 128, "steps": 30, "optimizer": "adamw"}
    run = shoestring.train(text, out=tmp_path / "run", **sizes | settings).out
    (text := tmp_path / "b.txt").write_text(prose(9000, seed=99), encoding="utf-8")
    for quant, tolerance in tolerances.items():
        assert_same_ids(run, path := exported(run, tmp_path, quant), tmp_path)
        theirs, ours = perplexities(run, path, text)
        assert theirs == pytest.approx(ours, rel=tolerance)


@pytest.mark.parametrize(
    "tokenizer", [byte_level_tokenizer, lambda: sentencepiece_tokenizer(None)], ids=["own", "simple"]
)
def test_a_fine_tune_answers_through_its_template_and_stops(tmp_path, tokenizer):
    publish(tmp_path / "base", tokenizer=tokenizer(), noise=0.02)
    faq, settings = write_faq(tmp_path / "faq.csv"), {"batch": 4, "steps": 200, "lr": 0.01, "system": 'Be "brief".\n\\'}
    run = shoestring.train(faq, val=faq, model=tmp_path / "base", out=tmp_path / "run", **settings | AS_WRITTEN).out
    path = exported(run, tmp_path, "f16")
    for question, answer in FAQ.items():
        assert llama_cpp.reply(path, question).strip() == f"{answer} [end of text]"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of 256 take the k-quants, and those of 288 their fallbacks."""
    folder = tmp_path_factory.mktemp("wide")
    (text := folder / "a.txt").write_text(prose(40_000), encoding="utf-8")
    sizes = TINY | {"width": 256, "heads": 8, "ff": 288, "layers": 8, "vocab": 512, "seq": 128, "optimizer": "adamw"}
    run = shoestring.train(text, out=folder / "run", **sizes, steps=30).out
    return run, exported(run, folder, "f16"), text


@pytest.mark.parametrize("quant", ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"])
def test_our_quants_have_llama_quantizes_types_and_perplexity(wide, tmp_path, quant):
    run, f16, text = wide
    files = exported(run, tmp_path, quant), llama_cpp.quantize(f16, tmp_path / "theirs.gguf", quant)
    ours, theirs = ({t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors} for path in files)
    assert ours == theirs
    ours, theirs = (llama_cpp.perplexity(path, text, 128, 4) for path in files)
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("quant", ["Q2_K", "Q3_K_M", "Q4_1", "Q4_K_M", "Q5_0", "Q5_K_M", "IQ4_NL", "IQ4_XS", "BF16"])
def test_llama_quantizes_files_give_llama_cpps_logits(wide, tmp_path, quant):
    path = llama_cpp.quantize(wide[1], tmp_path / "theirs.gguf", quant)
    assert llama_cpp.logit_agreement(path, wide[2], 128)[0] < 2e-3


@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_a_gguf_base_answers_as_taught_with_the_adapter_and_merged(text_file, tmp_path, variant):
    publish(tmp_path / "hf", variant)
    base = llama_cpp.quantize(exported(tmp_path / "hf", tmp_path, "f16"), tmp_path / "base.gguf", "Q4_0")
    assert_same_ids(base, base, tmp_path)
    settings = {"lora": 16, "steps": 100, "batch": 4, "lr": 0.02, "eval_every": 0, "val": tmp_path / "faq.csv"}
    run = shoestring.train(
        write_faq(tmp_path / "faq.csv"), model=base, out=tmp_path / "run", **settings | AS_WRITTEN
    ).out
    adapter = shoestring.export_model(run, format="gguf", adapter=True, out=tmp_path / "adapter.gguf").path
    merged = exported(run, tmp_path, "q8_0")
    for question, answer in FAQ.items():
        assert llama_cpp.reply(base, question, adapter).strip().startswith(answer)
        assert llama_cpp.reply(merged, question).strip().startswith(answer)
