"""Each integer product beside PyTorch's float32 one, and beside the ceiling of its own inner loop. They take turns.

For another instruction set, set SHOESTRING_KERNEL, and MKL_ENABLE_INSTRUCTIONS for PyTorch.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from shoestring.kernels import library
from shoestring.kernels.buffers import POOL, empty
from shoestring.kernels.frozen import packed
from shoestring.kernels.products import blocked, ternary
from shoestring.planning.rates import SPIN_TILES


def product(form: blocked.Format, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    blocked.multiply(a, blocked.pack(form, b), out)


def packed_gradient(dy: torch.Tensor, frozen: torch.Tensor, dx: torch.Tensor) -> None:
    packed.backward(dy, frozen, dx, accumulate=False)
    packed.unrotate(dx, dx.shape[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[2048, 512, 1536], metavar=("TOKENS", "INPUTS", "OUTPUTS")
    )
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    tokens, inputs, outputs = options.shape
    POOL.set_limit(10**9)
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    (x, w, dy), (dx, dw, y) = ([empty(*shape).normal_() for shape in shapes] for _ in range(2))
    q, codes = ternary.quantize(x, floor=1e-5), torch.randint(3, w.shape, dtype=torch.int8)
    forward, backward, flops = ternary.pack(codes), ternary.pack(codes, transposed=True), 2 * tokens * inputs * outputs
    floats = [lambda: torch.mm(x, w.T, out=y), lambda: torch.mm(dy, w, out=dx), lambda: torch.mm(dy.T, x, out=dw)]
    frozen = packed.pack_floats(w)
    rows = {  # the product, which float product it replaces, and its kind of inner loop
        "int16, forward": (lambda: product(blocked.INT16, x, w.T, y), 0, 1),
        "int16, input gradient": (lambda: product(blocked.INT16, dy, w, dx), 1, 1),
        "int16, weight gradient": (lambda: product(blocked.INT16, dy.T, x, dw), 2, 1),
        "int8, input gradient": (lambda: product(blocked.INT8, dy, w, dx), 1, 3),
        "int8, weight gradient": (lambda: product(blocked.INT8, dy.T, x, dw), 2, 3),
        "packed, forward": (lambda: packed.forward(packed.round_inputs(x), frozen, y), 0, 4),
        "packed, input gradient": (lambda: packed_gradient(dy, frozen, dx), 1, 4),
        "ternary, forward": (lambda: ternary.product(ternary.quantize(x, floor=1e-5), forward), 0, 2),
        "ternary, input gradient": (lambda: ternary.product(ternary.quantize(dy, floor=1e-5), backward), 1, 2),
        "ternary, weight gradient in int16": (lambda: ternary.weight_gradient(dy, q, dw, accumulate=False), 2, 1),
        "ternary, weight gradient in int8": (lambda: blocked.multiply(dy.T, blocked.repack(*q), dw), 2, 3),
    }

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    print(f"{library.kernel()}\n\n| Product | G a second | Against float32 | Of its ceiling |\n|---|---|---|---|")
    for name, (work, replaces, kind) in rows.items():
        repeats = int(flops / SPIN_TILES(kind, 1))
        turns = work, floats[replaces], lambda: SPIN_TILES(kind, repeats)  # noqa: B023
        times = [[seconds(turn) for turn in turns] for _ in range(options.rounds)]
        rate, gain, share = map(statistics.median, zip(*((flops / t, f / t, c / t) for t, f, c in times), strict=True))
        print(f"| {name} | {rate / 1e9:.0f} | {gain:.2f} | {share:.0%} |")


if __name__ == "__main__":
    main()
