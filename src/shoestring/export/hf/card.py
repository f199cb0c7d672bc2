"""A model card. It names no file of the machine that made it."""

import json

from shoestring.export.hf import model as hf
from shoestring.models.saved import ModelFiles

_TAGS = {  # of the Hub's pipelines; any other head is "text-classification"
    "causal_lm": "text-generation",
    "masked_lm": "fill-mask",
    "token_classification": "token-classification",
    "embedding": "sentence-similarity",
    "reranking": "text-ranking",
}
_SENTENCE_USE = """\
## Use

```python
import sentence_transformers

model = {opening}
```
"""
_USE = """\
## Use

```python
import {libraries}

model = {opening}
tokenizer = transformers.AutoTokenizer.from_pretrained('path/to/this/folder')
```
"""


def model_card(saved: ModelFiles, parameters: str, *, adapter: bool) -> str:
    config = saved.config
    metadata = saved.metadata
    base = metadata.get("base") if metadata.get("commit") else None  # only one from the Hub has a name that others know
    tag = _TAGS.get(config.head, "text-classification")
    library = hf.loader(config, adapter=adapter).partition(".")[0].replace("_", "-")
    local_base = "path/to/its/base" if adapter and (not base or config.ggml_types) else None
    opening = hf.opening(config, "path/to/this/folder", adapter=adapter, base=local_base)
    front = {"library_name": library, "pipeline_tag": tag, "base_model": base, "tags": ["shoestring"]}
    kind = f"{'ternary ' if config.ternary else ''}{config.family} model of {parameters} parameters"
    origin = f"fine-tuned from {base or 'another model'}" if metadata.get("base") else "trained from scratch"
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items() if value), "---", ""]
    lines.append(
        f"{'A LoRA adapter for a' if adapter else 'A'} {kind}, {origin if metadata else 'exported'} with Shoestring."
    )
    if base:
        lines.append(f"The licence of {base} applies to it.")
    if settings := metadata.get("settings"):
        rows = {"Step": f"{saved.step} of {settings.steps}", "Batch": f"{settings.batch} x up to {settings.seq} tokens"}
        rows["Optimizer"] = f"{settings.optimizer}, peak rate {settings.lr:g}"
        if config.lora:
            rows["LoRA"] = f"rank {config.lora.rank}, alpha {config.lora.alpha:g}"
        if config.factors:
            rows["Factors"] = f"rank {config.factors.rank}, multiplied out"
        if metadata["val_loss"] is not None:
            rows["Validation loss"] = f"{metadata['val_loss']:.4f}"
        lines += ["", "| Training | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]
    use = _SENTENCE_USE if library == "sentence-transformers" else _USE
    lines += ["", use.format(libraries=("peft, " if adapter else "") + "transformers", opening=opening)]
    if config.ternary:
        lines.append("For ternary weights, transformers needs the `accelerate` package.\n")
    return "\n".join(lines)
