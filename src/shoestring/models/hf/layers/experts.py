"""A mixture of experts, each a pair of our linears that takes all of its tokens at once.

Shapes: T = tokens, D = width, A = experts that a token is sent to, P = T A, E = experts.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shoestring.models.hf.call import current


def is_experts(module: nn.Module) -> bool:
    """Whether it has the attributes that transformers' `use_experts_implementation` gives."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def expert_name(module_name: str, expert: int, matrix: str) -> str:
    return f"{module_name}.{expert}.{matrix}.weight"


def experts_forward(
    module: Any, module_name: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    call = current()
    up, down = matrix_names(module)
    biases = {name: getattr(module, f"{name}_bias").unbind() for name in (up, down)} if module.has_bias else None

    def product(expert: int, matrix: str, x: Tensor) -> Tensor:
        name = expert_name(module_name, expert, matrix)
        call.uses(name)
        y = call.values.linear(name, x)
        return y.add_(biases[matrix][expert]) if biases else y

    experts_P, order_P = top_k_index.flatten().sort(stable=True)
    tokens_P = order_P // top_k_index.shape[1]
    chosen, counts = experts_P.unique_consecutive(return_counts=True)
    inputs = hidden_states.index_select(0, tokens_P).split(counts.tolist())
    outputs = []
    for expert, x in zip(chosen.tolist(), inputs, strict=True):
        h = product(expert, up, x)
        outputs.append(product(expert, down, module._apply_gate(h) if module.has_gate else module.act_fn(h)))
    y_PD = torch.cat(outputs)
    del inputs, outputs
    if getattr(module, "has_post_expert_norm", False):
        y_PD = module._apply_post_expert_norm(y_PD, experts_P)
    return torch.zeros_like(hidden_states).index_add_(0, tokens_P, y_PD * top_k_weights.flatten()[order_P, None])
