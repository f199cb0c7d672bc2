"""Measures how fast this machine does a job's kinds of work, on small samples and in well under a second each."""

import functools
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from shoestring.kernels.buffers import POOL, empty
from shoestring.kernels.device import CPU, HERE, fill_normal, here, using
from shoestring.kernels.frozen import packed
from shoestring.kernels.library import Kernel, is_native
from shoestring.kernels.mixers.attention import Heads, attention, attention_backward, rotation_table
from shoestring.kernels.products.arithmetic import FLOAT, Arithmetic
from shoestring.models.layer_factory import LayerFactory
from shoestring.nn.linear import Linear, LinearKind
from shoestring.nn.packed import PackedLinear, PackedLoraLinear
from shoestring.nn.weights import Packing, Weight, WeightCache
from shoestring.planning.cost_model import GPU_RATES, Rates
from shoestring.planning.devices import synchronize
from shoestring.settings.presets import Shape
from shoestring.settings.run_config import Lora
from shoestring.store.store import Store
from shoestring.store.tensor_files import TILE_BYTES, Spec

SPIN_TILES = Kernel("spin_tiles", "x nn")
_USUAL_RANK = 16
_WRITTEN_AT_ONCE = 64  # tokens
_POOL_LIMIT = 2 * TILE_BYTES  # within what any run allows for preparing its data


def seconds_per_call(work: Callable[[], object], patience: float) -> float:
    """The mean time of a call, after one that warms the buffers."""
    work()
    synchronize()
    start = time.perf_counter()
    calls = 0
    while not calls or time.perf_counter() - start < patience:
        work()
        synchronize()
        calls += 1
    return (time.perf_counter() - start) / calls


def product_rate(arithmetic: Arithmetic, patience: float, side: int = 768) -> float:
    """Flops a second in a product of square matrices, rounding and packing included."""
    a = empty(side, side).fill_(0.5)
    out = empty(side, side)
    return 2 * side**3 / seconds_per_call(lambda: arithmetic.multiply(a, arithmetic.right(a), out), patience)


def ceilings(patience: float) -> dict[str, float]:
    """Operations a second that the native kernels' inner loops reach when nothing waits for memory."""
    return {
        name: SPIN_TILES(kind, 2000) / seconds_per_call(functools.partial(SPIN_TILES, kind, 2000), patience)
        for kind, name in enumerate(("float32", "int16", "ternary", "int8") if is_native() else ())
    }


def float_peak(patience: float) -> float:
    """The best of several tries, as other programs can only lower it."""
    tries = (max(product_rate(FLOAT, patience / 8), ceilings(patience / 24).get("float32", 0)) for _ in range(4))
    return max(tries)


def _linear(kind: LinearKind, shape: Shape, tokens: int, patience: float) -> tuple[float, float]:
    inputs = min(shape.width, 1024)
    weight = Weight(Spec("sample", (min(shape.ff, 1024), inputs)), "matrix", 0.02)
    weight_cache = WeightCache(Store())
    linear = kind([weight])
    for each in linear.weights:
        each.initialise(weight_cache.store, seed=0)
    return _rates_of(linear, weight_cache, tokens, patience)


def _rates_of(linear: Linear, weight_cache: WeightCache, tokens: int, patience: float) -> tuple[float, float]:
    """Flops a second, forward and backward."""
    x = empty(tokens, linear.inputs).fill_(0.5)
    dy = empty(tokens, linear.outputs).fill_(0.5)
    saved = linear.prepare(x)
    flops = linear.flops(tokens)
    forward_s = seconds_per_call(lambda: linear.forward(linear.prepare(x), weight_cache), patience)
    return flops / forward_s, flops / seconds_per_call(lambda: linear.backward(saved, dy, weight_cache), patience)


def _packed_linear(shape: Shape, tokens: int, patience: float) -> tuple[float, float]:
    inputs = min(shape.width, 1024)
    rows_RB = packed.pack_floats(empty(min(shape.ff, 1024), inputs).fill_(0.5))
    weight = Weight(
        Spec("sample", tuple(rows_RB.shape), torch.int8), "matrix", frozen=True, packing=Packing(packed.KIND, inputs)
    )
    weight_cache = WeightCache(Store())
    weight_cache.store.put(weight.spec.name, rows_RB)
    linear = PackedLoraLinear(PackedLinear([weight]), [weight], Lora(_USUAL_RANK, _USUAL_RANK, ()))
    for each in linear.weights[1:]:
        each.initialise(weight_cache.store, seed=0)
    forward, backward = _rates_of(linear, weight_cache, tokens, patience)
    return forward, backward / 2  # as if the matrix had a gradient too, which the cost model takes off again


def writing_rate(shape: Shape, patience: float) -> float:
    """Flops a second in the products with which a base writes text. That is on the CPU, and in 8 bits."""
    with using(CPU):
        return _packed_linear(shape, _WRITTEN_AT_ONCE, patience)[0]


def _attention(shape: Shape, seq: int, patience: float) -> float:
    count = min(torch.get_num_threads(), 4)
    seq = min(seq, 1024)
    heads = Heads(count, count, shape.head_size)
    sequences = 1024 // seq
    width = count * heads.size
    positions = torch.arange(seq).repeat(sequences)
    inputs = (
        empty(sequences * seq, 3 * width).fill_(0.1),
        positions,
        here(rotation_table(seq, torch.ones(heads.size // 2))),
        heads,
    )
    return (
        3
        * 4
        * sequences
        * seq
        * seq
        * width
        / seconds_per_call(lambda: attention_backward(*inputs, attention(*inputs)), patience)
    )


def _stream(patience: float) -> float:
    a, b = (empty(TILE_BYTES // 4).fill_(1.0) for _ in range(2))
    return 2 * TILE_BYTES / seconds_per_call(lambda: a.copy_(b), patience)


def disk_rate(folder: Path, shape: Shape, patience: float) -> float:
    """Through a real store, with tensors of a typical size: a drive's delay counts as much as its speed."""
    sample = fill_normal(empty(min(shape.width * (shape.width + shape.ff) // 2, TILE_BYTES // 4)), 1.0, seed=0)
    names = [str(number) for number in range(2 + min(30, int(4e8 * patience / sample.nbytes)))]
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        store = stack.enter_context(closing(Store(folder)))
        store.place(names, window=0)

        def there_and_back() -> None:
            for name in names:
                store.put(name, sample)
            for name in names:
                store.take(name)

        return 2 * len(names) * sample.nbytes / seconds_per_call(there_and_back, 0)


def measure_rates(parts: LayerFactory, tokens: int, seq: int, disk: Path | None, patience: float) -> Rates:
    """`tokens` is the micro-batch's size, and `patience` is in seconds.

    `disk`, if the plan needs one, is a folder to create, fill and remove.
    """
    POOL.set_limit(_POOL_LIMIT)
    shape = parts.config.shape
    if parts.config.is_packed:
        forward, backward = _packed_linear(shape, min(tokens, 1024), patience)
    else:
        forward, backward = _linear(parts.block_linear, shape, min(tokens, 1024), patience)
    is_dense = not (parts.config.ternary or parts.config.factors)
    floats = forward if is_dense else _linear(parts.dense, shape, min(tokens, 512), patience)[0]
    moved = disk_rate(disk, shape, patience) if disk else (Rates() if HERE.is_cpu else GPU_RATES).disk
    return Rates(forward, backward, floats, _attention(shape, seq, patience), _stream(patience), moved)
