"""Folders as their publishers leave them."""

import json

import pytest
import tokenizers
import transformers
from support.hf_models import publish_hf_model
from support.published import AS_WRITTEN, CHATML, byte_level_tokenizer, publish, sentencepiece_tokenizer, write_faq

import shoestring
from shoestring import InputError
from shoestring.models.saved import describe

QUICK = AS_WRITTEN | {"lora": 2, "steps": 1, "eval_every": 0, "compare": False}


def filled_tokenizer():
    """It has a token for each row of the embedding."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<unused{n}>" for n in range(352 - len(tokenizer))]})
    return tokenizer


def test_a_special_token_past_the_embedding_is_read_as_text(tmp_path):
    (tokenizer := filled_tokenizer()).add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    assert tokenizer.convert_tokens_to_ids("<image_soft_token>") == 352
    publish(tmp_path / "base", tokenizer=tokenizer)
    faq = write_faq(tmp_path / "a.csv", {"What is <image_soft_token>?": "A token.", "And this?": "None."})
    run = shoestring.train(faq, model=tmp_path / "base", out=tmp_path / "run", **QUICK).out
    exported = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert len(exported) == 352
    assert exported("The cat<|im_end|>").input_ids == tokenizer("The cat<|im_end|>").input_ids
    assert shoestring.export_model(run, format="gguf", quant="f32", out=tmp_path / "a.gguf").path.is_file()


def test_a_word_past_the_embedding_is_refused(tmp_path):
    (tokenizer := filled_tokenizer()).add_tokens([tokenizers.AddedToken("quokka", special=False)])
    publish(tmp_path, tokenizer=tokenizer)
    with pytest.raises(InputError, match="353 tokens, and its model only 352"):
        describe(tmp_path, "it")


def test_a_template_in_chat_template_json_is_used(tmp_path):
    publish(tmp_path, tokenizer=byte_level_tokenizer(None))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert describe(tmp_path, "it")[1].config["chat_template"] == CHATML


BITSANDBYTES = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}
MLX = {"quantization": {"group_size": 64, "bits": 4}}


@pytest.mark.parametrize(
    ("name", "values", "card", "message"),
    [
        ("unsloth/Qwen3-0.6B-unsloth-bnb-4bit", BITSANDBYTES, "", "'bitsandbytes'.*\nGive unsloth/Qwen3-0.6B instead"),
        ("local", BITSANDBYTES | {"_name_or_path": "unsloth/tiny-bnb-4bit"}, "", "Give unsloth/tiny instead"),
        ("Qwen/Qwen3-4B-AWQ", AWQ, "---\nbase_model:\n- Qwen/Qwen3-4B\n---", "'awq'.*\nGive Qwen/Qwen3-4B instead"),
        ("mlx-community/tiny-4bit", MLX, "---\nbase_model: ada/tiny\n---", "with MLX.*\nGive ada/tiny instead"),
        (
            "ada/Tiny-1B-GPTQ-Int4",
            {"quantization_config": {"quant_method": "gptq"}},
            "A card.",
            "original Tiny-1B inst",
        ),
        ("local", MLX | {"quantization_config": MLX["quantization"]}, "", "Give the model that it was made from"),
    ],
)
def test_a_quantized_folder_is_refused_with_the_model_to_give(tmp_path, name, values, card, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | values))
    (tmp_path / "README.md").write_text(card)
    with pytest.raises(InputError, match=message):
        describe(tmp_path, name)


@pytest.mark.slow
def test_an_export_has_what_llama_cpps_converter_reads_of_a_sentencepiece_tokenizer(tmp_path):
    (tokenizer := sentencepiece_tokenizer(CHATML)).add_special_tokens({"additional_special_tokens": ["<|im_end|>"]})
    publish_hf_model(tmp_path / "base", "gemma2", tokenizer=tokenizer)
    (tmp_path / "base/tokenizer.model").write_bytes(b"its pieces")
    run = shoestring.train(write_faq(tmp_path / "a.csv"), model=tmp_path / "base", out=tmp_path / "run", **QUICK).out
    (tmp_path / "base/tokenizer.model").rename(tmp_path / "moved")
    folder = shoestring.export_model(run, format="hf", out=tmp_path / "exported").path
    assert (folder / "tokenizer.model").read_bytes() == b"its pieces"
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert added[str(tokenizer.convert_tokens_to_ids("<|im_end|>"))]["content"] == "<|im_end|>"
    text = "The cat<|im_end|> sees"
    assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == tokenizer(text).input_ids
