"""Adapters that PEFT makes, and comparing logits with PEFT's."""

import peft
import torch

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


def in_peft(base, adapter):
    return peft.PeftModel.from_pretrained(base, adapter).eval()


def our_logits(model, **options):
    with shoestring.load(model, **options) as loaded:
        return loaded._runner.logits(Batch([Sample(IDS[0].numpy(), IDS[0].numpy())]))


@torch.no_grad()
def assert_same_logits(theirs, model, **options):
    torch.testing.assert_close(our_logits(model, **options), theirs(input_ids=IDS).logits[0], atol=2e-4, rtol=1e-4)
