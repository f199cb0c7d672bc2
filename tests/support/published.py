"""Tiny random models of each family, saved by transformers as their publishers save them."""

import copy
import csv
import functools
import json

import tokenizers
import torch
import transformers
from support import prose

from shoestring.data.scan import TextChunk
from shoestring.data.tokenizers.tokenizer import END, train_bpe
from shoestring.models.stage import Context

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
FAQ = {
    "Who paints the moon?": "My aunt paints it.",
    "What does the cat see?": "A red boat by the river, at night.",
    "Where is the bread?": "007",
    "Who follows the dog?": "The old captain.\nAgain.",
}
# For tests of other things than the default recipe: the rows are learned as they are, and nothing else is.
AS_WRITTEN = {"augment": 0, "replay": 0}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
_KIN = _SIZES | {"intermediate_size": 96, "max_position_embeddings": 256}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
VARIANTS = {
    "llama": ("llama", _KIN | {"tie_word_embeddings": True}),
    "llama with biases": ("llama", _KIN | {"attention_bias": True, "mlp_bias": True}),
    "llama linear": ("llama", _KIN | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "llama3": (
        "llama",
        _KIN
        | {"head_dim": 16}
        | {"rope_parameters": _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", _KIN | {"head_dim": 16, "sliding_window": 128}),
    "qwen2": ("qwen2", _KIN),
    "qwen2 yarn": ("qwen2", _KIN | {"num_attention_heads": 2, "rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", _KIN | {"head_dim": 16, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}),
}


@functools.cache
def _bpe():
    return train_bpe([TextChunk(prose(20_000) + "\n\n\n\n" * 9, False, True, True)], 20_000, 340).json


def byte_level_tokenizer(template=CHATML):
    backend = tokenizers.Tokenizer.from_str(_bpe())
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)


def sentencepiece_tokenizer(template):
    """As Llama 2 and Mistral have: a start token, a space before the text, and bytes for what it lacks."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=350, special_tokens=first, show_progress=False)
    backend.train_from_iterator(prose(20_000).split(), trainer)
    model = json.loads(backend.to_str())["model"]
    tokenizer = transformers.LlamaTokenizer(
        vocab=model["vocab"], merges=[*map(tuple, model["merges"])], add_bos_token=True
    )
    tokenizer.chat_template = template
    return tokenizer


def publish(folder, variant="llama", *, tokenizer=None, dtype=torch.float32, noise=0.15, **saving):
    """Return the model as transformers reads it back. Every weight is random, gains and biases too."""
    family, sizes = VARIANTS[variant]
    tokenizer = tokenizer or byte_level_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=352, **copy.deepcopy(sizes), **ids)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return opened(folder)


def opened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model.eval()


def write_faq(path, rows=FAQ, header=("Question", "Answer")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows.items()])
    return path


def asking(question):
    return [{"role": "user", "content": question}]


def transformers_reply(folder, question, model=None):
    """The reply, and whether it stopped by itself."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), model or opened(folder)
    prompt = tokenizer.apply_chat_template(asking(question), add_generation_prompt=True, return_tensors="pt")
    unused = list(range(len(tokenizer), model.config.get_text_config().vocab_size))  # rows of the embedding
    with torch.compiler.set_stance("force_eager"):
        ids = model.generate(**prompt, max_new_tokens=48, do_sample=False, suppress_tokens=unused or None)
    ids = ids[0, prompt.input_ids.shape[1] :]
    return tokenizer.decode(ids[:-1]), len(ids) < 48


@torch.no_grad()
def our_logits(loaded, ids):
    runner, x = loaded._runner, torch.tensor(ids)
    context = Context(runner.weight_cache, torch.arange(len(ids)), runner.seq)
    for stage in runner.model.stages:
        x = stage(x, context)
        runner.weight_cache.release()
    return x


@torch.no_grad()
def their_logits(model, ids):
    with torch.compiler.set_stance("force_eager"):
        return model(torch.tensor([ids])).logits[0]
