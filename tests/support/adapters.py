"""Adapters that PEFT makes, and comparing logits with PEFT's."""

import json

import peft
import tokenizers
import torch
import transformers
from support import prose
from support.tiny_models import tiny_model

import shoestring
from shoestring.data.sampling.batches import Batch, Sample

IDS = torch.arange(20, 50)[None]


def publish_adapter(folder, model, *, task_type="CAUSAL_LM", steps=3, **options):
    """PEFT trains it for a few large steps, so that every trained tensor has moved."""
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, task_type=task_type, **options))
    optimizer = torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        tuned(input_ids=IDS, labels=IDS if task_type == "CAUSAL_LM" else torch.tensor([1])).loss.backward()
        optimizer.step()
    tuned.save_pretrained(folder)
    return folder


def publish_embedding_model(folder, **general):
    """A BERT with mean pooling. `general` is its config_sentence_transformers.json."""
    tiny_model("bert", "masked", transformers.BertModel).save_pretrained(folder)
    backend = tokenizers.BertWordPieceTokenizer()
    backend.train_from_iterator([prose(5000)], vocab_size=300, min_frequency=1, show_progress=False)
    transformers.BertTokenizer(vocab=backend.get_vocab()).save_pretrained(folder)
    width = transformers.AutoConfig.from_pretrained(folder).hidden_size
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(general))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"embedding_dimension": width, "pooling_mode": "mean"}))


def in_peft(base, adapter):
    return peft.PeftModel.from_pretrained(base, adapter).eval()


def our_logits(model, **options):
    with shoestring.load(model, **options) as loaded:
        return loaded._runner.logits(Batch([Sample(IDS[0].numpy(), IDS[0].numpy())]))


@torch.no_grad()
def assert_same_logits(theirs, model, **options):
    torch.testing.assert_close(our_logits(model, **options), theirs(input_ids=IDS).logits[0], atol=2e-4, rtol=1e-4)
