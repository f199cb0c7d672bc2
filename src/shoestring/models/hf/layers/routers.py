"""Finding the routers of a transformers model whose config asks for their loss."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from shoestring.models.hf.call import current
from shoestring.models.load_balancing import Balancing


def _record(index: int, _module: nn.Module, _inputs: object, output: Any) -> None:
    current().router_logits.append(output[index] if isinstance(output, tuple) else output)


def _recorders(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        found = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits", [])
        yield from found if isinstance(found, list) else [found]


def listen(model: Any) -> Balancing | None:
    """From now on, the routers' logits go to the current call, and transformers does not gather them."""
    config = model.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return None
    config.output_router_logits = False
    coefficient = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0))
    indices = {
        module: getattr(recorder, "index", 0)
        for recorder in _recorders(model)
        for name, module in model.named_modules()
        if isinstance(module, getattr(recorder, "target_class", recorder) or ())
        and (getattr(recorder, "layer_name", None) or "") in name
    }
    if not (coefficient and indices):
        return None
    for module, index in indices.items():
        module.register_forward_hook(functools.partial(_record, index))
    return Balancing(coefficient, getattr(config, "num_experts_per_tok", 0))
