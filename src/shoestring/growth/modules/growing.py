"""Growing a user's own model: its weights and its optimizer move into a larger one of the same kind."""

import re
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoestring.growth.modules import optimizer_state
from shoestring.growth.new_values import WRITERS, gain_factor, overlay, starts_at_zero
from shoestring.settings.growth.model_shape import layer_places

_BLOCK = re.compile(r"(?<![^.])\d+(?=\.)")


def _depth(model: nn.Module) -> int:
    return 1 + max((int(match[0]) for name, _ in model.named_parameters() if (match := _BLOCK.search(name))), default=0)


def _eps_name(module: nn.Module) -> str | None:
    """Of an RMSNorm."""
    is_rms = "rms" in type(module).__name__.lower()
    return next((name for name in ("variance_epsilon", "eps") if is_rms and getattr(module, name, None)), None)


def _check(name: str, old: Tensor, new: Tensor | None, modules: tuple[nn.Module, nn.Module | None]) -> None:
    if new is None or new.ndim != old.ndim or any(n < o for n, o in zip(new.shape, old.shape, strict=True)):
        raise ValueError(f"the larger model has no room for {name}")
    for size in ("head_dim", "num_key_value_groups"):
        if getattr(modules[0], size, None) != getattr(modules[1], size, None):
            raise ValueError(f"{size} must stay as it is; add whole heads in their groups")


@torch.no_grad()
def grow(
    small: nn.Module, large: nn.Module, *, writers: Collection[str] = WRITERS, optimizer: Optimizer | None = None
) -> None:
    """Make `large`, freshly initialised, compute what `small` does. Both are pre-norm Transformers with RMSNorm.

    `writers` names the layers that add to the residual stream. The optimizer then trains `large`.
    """
    places = layer_places(_depth(small), _depth(large))
    news = dict(large.named_parameters())
    modules = dict(large.named_modules())
    names = {
        _BLOCK.sub(lambda match: str(places[int(match[0])]), name, count=1): name
        for name, _ in small.named_parameters()
    }
    if unknown := [writer for writer in writers if not any(name.rpartition(".")[2] == writer for name in modules)]:
        raise ValueError(
            f"the model has no layer named {unknown[0]!r}; say in `writers` what adds to its residual stream"
        )
    for name, old_name in names.items():
        old = small.get_parameter(old_name)
        (owner, parent) = (".".join(old_name.split(".")[:-n]) for n in (1, 2))
        _check(name, old, news.get(name), (small.get_submodule(parent), modules.get(".".join(name.split(".")[:-2]))))
        if old.shape != news[name].shape and name.endswith((".sparse", ".S")):
            raise ValueError(f"{name} cannot be widened; keep the rank, and grow a sparse model only in depth")
        if (
            old.shape != news[name].shape
            and old.ndim == 1
            and name.endswith(".weight")
            and not _eps_name(small.get_submodule(owner))
        ):
            raise ValueError(f"{owner} is not an RMSNorm with an eps, so a wider model would compute something else")
    optimizer_state.require_plain_state(optimizer, small.parameters())
    for name, new in news.items():
        if starts_at_zero(name, in_new_block=name not in names, writers=writers):
            new.zero_()
        if name not in names:
            optimizer_state.enrol(optimizer, small.get_parameter(_BLOCK.sub("0", name, count=1)), [(name, new)])
    for name, old_name in names.items():
        old = small.get_parameter(old_name)
        new = news[name]
        norm = small.get_submodule(old_name.rpartition(".")[0])
        new_norm = modules[name.rpartition(".")[0]]
        overlay(new, old)
        if eps_name := _eps_name(norm):
            new.mul_(factor := gain_factor(len(old), len(new)))
            setattr(new_norm, eps_name, getattr(norm, eps_name) * factor**2)

        def pad(moment: Tensor, is_square: bool, new: Tensor = new) -> Tensor:
            return overlay(moment.new_full(new.shape, optimizer_state.filler(optimizer, moment, is_square)), moment)

        optimizer_state.succeed(optimizer, old, new, pad, name)
    _share_eps(large, modules)


def _share_eps(large: nn.Module, modules: dict[str, nn.Module]) -> None:
    """A transformers model has one eps, in its config, and must have the final norm's to be saved as it is."""
    norms = [(module, name) for module in modules.values() if (name := _eps_name(module))]
    if norms and hasattr(config := getattr(large, "config", None), "rms_norm_eps"):
        config.rms_norm_eps = eps = getattr(*norms[-1])  # type: ignore[union-attr]
        for module, name in norms:
            setattr(module, name, eps)
