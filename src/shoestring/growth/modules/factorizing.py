"""Factorizing, resizing and growing users' own modules, with their optimizer's state."""

import fnmatch
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoestring.growth import factors
from shoestring.growth.factors import RANK_AXES, Triple
from shoestring.growth.modules import optimizer_state
from shoestring.growth.modules.low_rank_linear import LowRankLinear
from shoestring.kernels.products.sparse import entries_per_row
from shoestring.randomness import derive_seed

_HEADS = ("*lm_head", "head", "*.head", "*classifier")


def _candidates(model: nn.Module, skip: Collection[str]) -> list[dict[str, nn.Linear]]:
    """The linears that share each weight, by name. A weight that anything else holds too is left alone."""
    holders = Counter[Tensor]()
    groups = defaultdict[Tensor, dict[str, nn.Linear]](dict)
    for name, module in model.named_modules(remove_duplicate=False):
        holders.update(module.parameters(recurse=False))
        parent = model.get_submodule(name.rpartition(".")[0])
        # torch's own Transformer layers read their linears' weights directly.
        is_called = not isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer)
        if name and type(module) is nn.Linear and is_called and not any(fnmatch.fnmatchcase(name, p) for p in skip):
            groups[module.weight][name] = module
    return [group for weight, group in groups.items() if len(group) == holders[weight]]


def _put(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, own = name.rpartition(".")
    module.train(model.get_submodule(name).training)
    setattr(model.get_submodule(parent), own, module)


def _like(values: Tensor, old: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach().to(old).contiguous(), old.requires_grad)


def memory_saved(
    model: nn.Module, rank: int, *, sparse: float = 0.0, skip: Collection[str] = _HEADS, bytes_per_parameter: float = 16
) -> int:
    """Bytes that `factorize` would save; negative if it would cost. 16 is for float32 with gradients and AdamW."""
    saved = 0.0
    for outputs, inputs in (next(iter(group.values())).weight.shape for group in _candidates(model, skip)):
        entries = outputs * entries_per_row(inputs, sparse)
        fewer = outputs * inputs - min(rank, outputs, inputs) * (outputs + inputs + 1) - entries
        saved += bytes_per_parameter * fewer - 4 * entries
    return round(saved)


@torch.no_grad()
def factorize(
    model: nn.Module,
    rank: int,
    *,
    sparse: float = 0.0,
    skip: Collection[str] = _HEADS,
    seed: int = 0,
    optimizer: Optimizer | None = None,
) -> dict[str, float]:
    """Replace its `nn.Linear`s, but for names that match `skip`, by their SVD. Return each one's relative error."""
    if not (groups := _candidates(model, skip)):
        raise ValueError("the module holds no nn.Linear that can be factorized")
    errors = {}
    for group in groups:
        first, weight = next((name, linear.weight) for name, linear in group.items())
        (outputs, inputs) = weight.shape
        size = min(rank, *weight.shape)
        make = functools.partial(LowRankLinear, inputs, outputs, size, sparse=sparse, seed=derive_seed(seed, first))
        with torch.random.fork_rng(devices=[]):
            layers = {linear: make() for linear in dict.fromkeys(group.values())}
        places = layers[group[first]].places
        triple, values, error = factors.approximate(weight.to("cpu", torch.float32, copy=True), size, places)
        named = zip(("U", "S", "V", "sparse"), (*triple, values), strict=True)
        parts = {key: _like(tensor, weight) for key, tensor in named if tensor is not None}
        for name, linear in group.items():
            for key, parameter in (parts | {"bias": linear.bias}).items():
                setattr(layers[linear], key, parameter)
            _put(model, name, layers[linear].to(weight.device))
            errors[name] = error
        optimizer_state.enrol(optimizer, weight, [(f"{first}.{key}", parameter) for key, parameter in parts.items()])
        optimizer_state.retire(optimizer, weight)
    return errors


def _factored(model: nn.Module) -> list[dict[str, LowRankLinear]]:
    groups = defaultdict[Tensor, dict[str, LowRankLinear]](dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LowRankLinear):
            groups[module.U][name] = module
    if not groups:
        raise ValueError("the module holds no LowRankLinear")
    return list(groups.values())


@torch.no_grad()
def densify(model: nn.Module, *, optimizer: Optimizer | None = None) -> None:
    """Replace each `LowRankLinear` in it by the `nn.Linear` that computes the same."""
    if isinstance(model, LowRankLinear):
        raise ValueError("a module cannot replace itself; give its parent, or use its dense()")
    for group in _factored(model):
        first, old = next(iter(group.items()))
        weight = _like(old.dense(), old.U)
        linears = {layer: nn.Linear(old.in_features, old.out_features, device="meta") for layer in group.values()}
        for name, layer in group.items():
            linears[layer].weight = weight
            linears[layer].register_parameter("bias", layer.bias)
            _put(model, name, linears[layer])
        optimizer_state.enrol(optimizer, old.U, [(f"{first}.weight", weight)])
        for parameter in (old.U, old.S, old.V, *([old.sparse] if old.sparse is not None else [])):
            optimizer_state.retire(optimizer, parameter)


@torch.no_grad()
def _change_factors(
    model: nn.Module, optimizer: Optimizer | None, change: Callable[[str, Triple], tuple[Triple, Triple]]
) -> None:
    """`change` returns the new factors, and the maps of their moments. A direction that nothing maps to is new."""
    groups = _factored(model)
    optimizer_state.require_plain_state(
        optimizer, (getattr(m, k) for group in groups for m in group.values() for k in "USV")
    )
    for group in groups:
        name, first = next(iter(group.items()))
        olds = (first.U, first.S, first.V)
        triple, maps = change(name, Triple(*(old.detach().float().cpu() for old in olds)))
        for key, old, values, map_RQ, axis in zip("USV", olds, triple, maps, RANK_AXES, strict=True):

            def move(moment: Tensor, is_square: bool, map_RQ: Tensor = map_RQ, axis: int = axis) -> Tensor:
                result = factors.mapped(moment.float().cpu(), axis, map_RQ, is_square=is_square)
                is_new = (~map_RQ.any(0)).nonzero()[:, 0]
                return result.index_fill_(axis, is_new, optimizer_state.filler(optimizer, moment, is_square)).to(moment)

            optimizer_state.succeed(optimizer, old, new := _like(values, old), move)
            for layer in group.values():
                setattr(layer, key, new)


def refactorize(model: nn.Module, *, optimizer: Optimizer | None = None) -> None:
    """Make each `LowRankLinear`'s U and V orthonormal and its S the singular values. The function stays."""
    _change_factors(model, optimizer, lambda _, triple: factors.diagonalise(triple))


def set_rank(model: nn.Module, rank: int, *, seed: int = 0, optimizer: Optimizer | None = None) -> None:
    """For each `LowRankLinear`: add faint directions, or keep the strongest singular ones."""
    if rank < 1:
        raise ValueError(f"rank must be 1 or more, not {rank}")

    def change(name: str, old: Triple) -> tuple[Triple, Triple]:
        size = len(old.s_R)
        new_size = min(rank, len(old.u_NR), old.v_RK.shape[1])
        if new_size < size:
            triple, maps = factors.diagonalise(old)
            return triple.take(range(new_size)), Triple(*(map_RQ[:, :new_size] for map_RQ in maps))
        new = factors.newborn(old, new_size - size, derive_seed(seed, name, size))
        return old.join(new), Triple(*3 * [torch.eye(size, new_size)])

    _change_factors(model, optimizer, change)
