"""Our kernels for hybrid models beside transformers' CPU code: one layer's recurrence, forward and backward."""

import inspect
import statistics
import time
from collections.abc import Callable

import torch
from support.weigh import cpu_name
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from shoestring.models.hf.call import CURRENT, Call
from shoestring.models.hf.layers import recurrences
from shoestring.models.hf.rows import BatchLayout, rows_of

TOKENS = 512
ROUNDS = 5


def leaf(*shape: int) -> torch.Tensor:
    return torch.rand(shape, requires_grad=True)


def delta_rule(function: Callable) -> torch.Tensor:
    q, k, v = (leaf(1, TOKENS, 16, 128) for _ in range(3))
    return function(q, k, v, g=-leaf(1, TOKENS, 16), beta=leaf(1, TOKENS, 16), use_qk_l2norm_in_kernel=True)[0]


def mamba_2(function: Callable) -> torch.Tensor:
    b, c = (leaf(1, TOKENS, 1, 128) for _ in range(2))
    return function(leaf(1, TOKENS, 48, 32), leaf(1, TOKENS, 48), -leaf(48), b, c, chunk_size=256, D=leaf(48))


def convolution(function: Callable) -> torch.Tensor:
    return function(leaf(1, TOKENS, 6144).mT, leaf(6144, 4), activation="silu")


def seconds(case: Callable, function: Callable) -> float:
    began = time.perf_counter()
    case(function).sum().backward()
    return time.perf_counter() - began


def main() -> None:
    CURRENT.set(Call(None, next(rows_of(torch.arange(TOKENS), BatchLayout.SINGLE))))
    print(f"On {cpu_name()}\n| Function | transformers (ms) | Ours (ms) | Against it |\n|---|---|---|---|")
    cases = {
        "torch_chunk_gated_delta_rule": (delta_rule, qwen),
        "mamba2_chunk_scan": (mamba_2, granite),
        "causal_conv1d_fn": (convolution, qwen),
    }
    for name, (case, module) in cases.items():
        functions = inspect.unwrap(getattr(module, name)), getattr(recurrences, name)
        rounds = [[seconds(case, function) for function in functions] for _ in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"| `{name}` | {1e3 * theirs:.0f} | {1e3 * ours:.0f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
