"""Tokenizers, templates and sampling on their way into a GGUF file and out of one."""

import json
import re

import gguf
import pytest
import tokenizers
import transformers
from support import llama_cpp, prose
from support.gguf_files import metadata_of, rewritten
from support.published import AS_WRITTEN, CHATML, FAQ, asking, publish, sentencepiece_tokenizer, write_faq
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

import shoestring
from shoestring.data.chat.template import Chat
from shoestring.models.saved import describe

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
REST = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PUBLISHED_RULES = {  # as in the tokenizer.json of Mistral's models, and of Phi-4-mini and gpt-oss
    "tekken": rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{REST}",
    "gpt-4o": rf"{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}|\p{{N}}{{1,3}}|{REST}",
}
MIXED = "It's 12345 o'clock, camelCase HTTPServer isn't at a/b//\n\n  c 2024.\n"
PHI3 = (
    "{% for m in messages %}{{ '<|' + m['role'] + '|>\\n' + m['content'] + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
CODE = "the cat:\n    the dog\n        the  boat\n"
QUICKLY = {"lora": 4, "steps": 1, "eval_every": 0, "compare": False} | AS_WRITTEN


def exported(model, path, **options):
    return shoestring.export_model(model, format="gguf", out=path, quant="f32", **options).path


def exported_with(tokenizer, folder, name="a"):
    publish(folder / "base", tokenizer=tokenizer)
    return exported(folder / "base", folder / f"{name}.gguf")


def tokenizer_of(path):
    return describe(path, "it")[1]


def their_ids(path, text, **options):
    (file := path.with_suffix(".txt")).write_bytes(text.encode())
    return llama_cpp.token_ids(path, file, **options)


def splitting_by(rule):
    """Its merges were learned on whole lines, so any other split gives other ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=["</s>"], show_progress=False
    )
    backend.train_from_iterator([MIXED], trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(rule), "isolated"), bytewise]
    )
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def with_byte_fallback(*, adds_space):
    """With room for eight more tokens in the tiny models' embedding."""
    described = json.loads(sentencepiece_tokenizer(None).backend_tokenizer.to_str())["model"]
    vocab = {token: index for token, index in described["vocab"].items() if index < 340}
    merges = [(left, right) for left, right in described["merges"] if left + right in vocab]
    vocab |= {"▁▁": 340, "▁▁▁▁": 341}
    backend = tokenizers.Tokenizer(
        models.BPE(vocab, [("▁", "▁"), ("▁▁", "▁▁"), *merges], unk_token="<unk>", byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    return backend


def like_gemma():
    backend = with_byte_fallback(adds_space=False)
    backend.add_tokens([tokenizers.AddedToken(spaces, normalized=False) for spaces in ("▁▁", "▁▁▁▁")])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token="<s>")


def like_phi3():
    backend = with_byte_fallback(adds_space=True)
    backend.add_special_tokens(["<|endoftext|>"])
    roles = ("<|user|>", "<|assistant|>", "<|end|>")
    backend.add_special_tokens([tokenizers.AddedToken(role, rstrip=True, normalized=False) for role in roles])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=PHI3)


@pytest.mark.parametrize("name", PUBLISHED_RULES)
def test_a_published_split_rule_is_named_and_read_back(tmp_path, name):
    tokenizer = splitting_by(PUBLISHED_RULES[name])
    path = exported_with(tokenizer, tmp_path)
    assert metadata_of(path)["tokenizer.ggml.pre"] == name
    assert tokenizer_of(path).encode(MIXED) == tokenizer(MIXED).input_ids


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED_RULES)
def test_llama_cpp_splits_by_a_published_rule(tmp_path, name):
    tokenizer = splitting_by(PUBLISHED_RULES[name])
    assert their_ids(exported_with(tokenizer, tmp_path), MIXED) == tokenizer(MIXED).input_ids


@pytest.mark.slow
def test_llama_cpp_splits_the_export_of_a_pixtral_file_as_training_did(tmp_path):
    tokenizer = splitting_by(PUBLISHED_RULES["tekken"])
    renamed = {"tokenizer.ggml.pre": "pixtral"}
    with_rule = tmp_path / "base"
    publish(with_rule)
    plain = exported(with_rule, tmp_path / "plain.gguf")
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(described["vocab"], key=described["vocab"].get)
    renamed["tokenizer.ggml.tokens"] = tokens + [f"[PAD{index}]" for index in range(len(tokens), 352)]
    renamed["tokenizer.ggml.token_type"] = [3] + [1] * (len(tokens) - 1) + [5] * (352 - len(tokens))
    renamed["tokenizer.ggml.merges"] = [" ".join(pair) for pair in described["merges"]]
    base = rewritten(plain, tmp_path / "pixtral.gguf", renamed)
    assert tokenizer_of(base).encode(MIXED) == tokenizer(MIXED).input_ids
    assert their_ids(exported(base, tmp_path / "again.gguf"), MIXED) == tokenizer(MIXED).input_ids


@pytest.mark.slow
@pytest.mark.parametrize("through_ollama", [False, True])
def test_llama_cpp_reads_and_prints_gemmas_indentation_as_spaces(tmp_path, through_ollama):
    tokenizer = like_gemma()
    path = exported_with(tokenizer, tmp_path)
    if through_ollama:  # whose converter keeps SentencePiece's types
        types = metadata_of(path)["tokenizer.ggml.token_type"]
        types[340:342] = [int(gguf.TokenType.USER_DEFINED)] * 2
        path = exported(rewritten(path, tmp_path / "b.gguf", {"tokenizer.ggml.token_type": types}), tmp_path / "c.gguf")
    assert 341 in tokenizer(CODE).input_ids
    assert their_ids(path, CODE) == tokenizer(CODE).input_ids
    assert "341 -> '    '" in llama_cpp.run("tokenize", path, "-p", CODE).stdout


def test_a_phi3_file_drops_the_white_space_after_its_control_tokens(tmp_path):
    tokenizer = like_phi3()
    path = exported_with(tokenizer, tmp_path)
    expected = tokenizer.apply_chat_template(asking("the cat"), add_generation_prompt=True).input_ids
    assert Chat(tokenizer_of(path)).prompt(asking("the cat")) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("make", "name"), [(like_phi3, "tuned"), (lambda: sentencepiece_tokenizer(PHI3), "Phi-3")])
def test_the_files_name_does_not_change_how_llama_cpp_tokenizes_a_prompt(tmp_path, make, name):
    path = exported_with(make(), tmp_path, name)
    chat = Chat(tokenizer_of(tmp_path / "base"))
    rendered = chat.render(asking("the cat"), asking=True) if make is like_phi3 else "the cat"
    assert their_ids(path, rendered, controls=True) == chat.encode(rendered)


def test_a_token_past_the_embedding_is_left_out(tmp_path):
    path = exported_with(None, tmp_path)
    found = metadata_of(path)
    more = {"tokenizer.ggml.tokens": [*found["tokenizer.ggml.tokens"], "<image_soft_token>"]}
    more["tokenizer.ggml.token_type"] = [*found["tokenizer.ggml.token_type"], int(gguf.TokenType.CONTROL)]
    longer = rewritten(path, tmp_path / "b.gguf", more)
    assert tokenizer_of(longer).encode(prose(200)) == tokenizer_of(path).encode(prose(200))
    assert len(metadata_of(exported(longer, tmp_path / "c.gguf"))["tokenizer.ggml.tokens"]) == 352


@pytest.mark.parametrize("is_instruct", [False, True])
def test_a_chatml_file_is_taught_an_end_token_that_it_knows(tmp_path, is_instruct):
    path = exported_with(None, tmp_path)
    if is_instruct:
        end = metadata_of(path)["tokenizer.ggml.tokens"].index("<|im_end|>")
        path = rewritten(path, tmp_path / "b.gguf", {"tokenizer.ggml.eos_token_id": end})
    run = shoestring.train(write_faq(tmp_path / "faq.csv"), model=path, out=tmp_path / "run", **QUICKLY).out
    assert Chat(tokenizer_of(run)).turn_end == ("<|im_end|>" if is_instruct else "<|endoftext|>")


def test_a_run_on_a_file_exports_its_own_template_and_sampling(tmp_path):
    thinking = CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    own = {
        "tokenizer.chat_template": thinking,
        "tokenizer.chat_template.tool_use": CHATML,
        "general.sampling.temp": 0.7,
    }
    base = rewritten(exported_with(None, tmp_path), tmp_path / "b.gguf", own)
    faq = write_faq(tmp_path / "faq.csv")
    settings = QUICKLY | {"system": "Be brief.", "augment": 2}  # a table of facts is answered greedily
    run = shoestring.train(faq, model=base, out=tmp_path / "run", **settings).out
    path = exported(run, tmp_path / "merged.gguf")
    prompt = Chat(tokenizer_of(path)).render(asking(next(iter(FAQ))), asking=True)
    assert prompt.startswith("<|im_start|>system\nBe brief.")
    assert prompt.endswith("<think></think>")
    assert metadata_of(path)["general.sampling.temp"] == 0
    adapter = shoestring.export_model(run, format="gguf", adapter=True, out=tmp_path / "adapter.gguf")
    assert (tmp_path / "adapter.jinja").read_text() == metadata_of(path)["tokenizer.chat_template"]
    assert re.search(r"adapter.jinja .*--temp 0\b(?!\.)", "\n".join(adapter.usage))
    assert "tokenizer.chat_template.tool_use" not in metadata_of(path)


def test_a_tokenizer_that_stops_the_export_is_named_before_training(tmp_path, caplog):
    publish(tmp_path / "base", tokenizer=splitting_by(r"\w+|\W"))
    run = shoestring.train(write_faq(tmp_path / "a.csv"), model=tmp_path / "base", out=tmp_path / "run", **QUICKLY).out
    assert "no GGUF is written for a model with a tokenizer" in caplog.text
    with pytest.raises(shoestring.InputError, match="a tokenizer that llama"):
        exported(run, tmp_path / "a.gguf")
