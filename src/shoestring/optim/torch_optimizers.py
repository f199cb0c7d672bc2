"""The rules as `torch.optim.Optimizer`s, for any model."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shoestring.kernels.buffers import empty
from shoestring.optim import low_rank, rules
from shoestring.optim.param_updater import ParamUpdater
from shoestring.optim.rule import Rule, Update
from shoestring.store.tensor_files import Spec

Group = dict[str, Any]
_TABLES = re.compile(r"embed|(^|\.)(wte|wpe|lm_head|head|classifier)\.")
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "lr": (lambda x: x >= 0, "0 or more"),
    "eps": (lambda x: x > 0, "more than 0"),
    "weight_decay": (lambda x: x >= 0, "0 or more"),
    "betas": (lambda x: len(x) == 2 and all(0 <= beta < 1 for beta in x), "two numbers from 0 to below 1"),
    "momentum": (lambda x: 0 <= x < 1, "from 0 to below 1"),
    "state_bits": (lambda x: x in (8, 32), "32 or 8"),
    "rank": (lambda x: isinstance(x, int) and x > 0, "a whole number from 1"),
    "renew_every": (lambda x: isinstance(x, int) and x > 0, "a whole number from 1"),
}


def _local(x: Tensor) -> Tensor:
    """Under FSDP2, this process's rows."""
    local: Tensor = x.to_local() if hasattr(x, "to_local") else x
    return local


class _Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[Rule]  # with its defaults
    _options: ClassVar[tuple[str, ...]] = ()
    _takes_tables: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        state_bits: int = 32,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - set(self._options):
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}; its own are {self._options}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "state_bits": state_bits}
        own = {name: getattr(self._rule, name) for name in self._options}
        super().__init__(params, defaults | {"seed": seed, "adamw": None} | own | options)

    def add_param_group(self, param_group: Group) -> None:
        for name, (holds, wanted) in _CHECKS.items():
            if name in self.defaults and not holds(value := param_group.get(name, self.defaults[name])):
                raise ValueError(f"{name} must be {wanted}, not {value!r}")
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            if parameter.requires_grad and parameter.dtype not in (torch.float32, torch.bfloat16):
                self.param_groups.pop()
                raise TypeError(f"parameters must be float32 or bfloat16, not {parameter.dtype}")

    def _parameters(self) -> Iterator[tuple[str, Tensor, Group]]:
        """Without names, each is known by its number."""
        numbers = map(str, itertools.count())
        for group in self.param_groups:
            for parameter, name in zip(group["params"], group.get("param_names", numbers), strict=False):
                yield name, parameter, group

    def _why_adamw(self, name: str, parameter: Tensor, group: Group) -> str | None:
        if parameter.ndim < 2:
            return "it has fewer than two dimensions"
        if group["adamw"] is not None:
            return "its group asks for it" if group["adamw"] else None
        return "its name is that of an embedding or a head" if _TABLES.search(name) and not self._takes_tables else None

    def fallbacks(self) -> dict[str, str]:
        """The parameters that take AdamW instead of this rule, and why."""
        reasons = {name: self._why_adamw(name, p, group) for name, p, group in self._parameters() if p.requires_grad}
        return {name: reason for name, reason in reasons.items() if reason and not isinstance(self._rule, rules.AdamW)}

    def state_bytes(self) -> int:
        """What the state takes now. It is made at a parameter's first step."""
        return sum(
            value.nbytes for state in self.state.values() for value in state.values() if isinstance(value, Tensor)
        )

    def _param_updater(self, name: str, parameter: Tensor, group: Group) -> ParamUpdater:
        rule = rules.AdamW() if self._why_adamw(name, parameter, group) else self._rule
        fields = {field.name for field in dataclasses.fields(rule)}  # type: ignore[arg-type]
        rule = dataclasses.replace(rule, **{key: group[key] for key in fields & group.keys()})  # type: ignore[type-var]
        sides = (len(parameter), parameter[0].numel()) if parameter.ndim > 1 else (parameter.numel(),)
        return ParamUpdater(rule, Spec(name, sides, parameter.dtype), group["state_bits"])

    def _update(self, name: str, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        state = self.state[parameter]
        whole = parameter
        parameter = _local(parameter)
        param_updater = self._param_updater(name, parameter, group)
        if param_updater.rule.is_whole and parameter.shape != whole.shape:
            raise TypeError(f"{type(self).__name__} needs whole matrices, and {name} is sharded; use AdamW or AdamMini")
        slots = [spec.name.rpartition("@")[2] for spec in param_updater.state]
        if not state:
            state.update(
                {
                    s: torch.zeros(spec.shape, dtype=spec.dtype)
                    for s, spec in zip(slots, param_updater.state, strict=True)
                },
                step=0,
            )
        if {s: (spec.shape, spec.dtype) for s, spec in zip(slots, param_updater.state, strict=True)} != {
            key: (value.shape, value.dtype) for key, value in state.items() if key != "step"
        }:
            raise ValueError(f"the state of {name} was made by another rule, rank or state_bits")
        state["step"] += 1
        update = Update(state["step"], float(group["lr"]), group["weight_decay"], 1.0, group["seed"])
        values = parameter.detach().cpu().contiguous().view(param_updater.spec.shape)
        gradients = gradient.to_dense().reshape(values.shape)
        for part, rows in enumerate(param_updater.parts):
            own = empty(len(rows), *values.shape[1:]).copy_(gradients[rows.start : rows.stop])
            held = [state[s][r.start : r.stop] for s, (_, r) in zip(slots, param_updater.state_rows(part), strict=True)]
            param_updater.apply(part, values[rows.start : rows.stop], own, held, update)
        if values.data_ptr() != parameter.data_ptr():
            parameter.copy_(values.view(parameter.shape))
        torch.autograd.graph.increment_version(parameter)  # the kernels write behind autograd's back

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for name, parameter, group in self._parameters():
                if parameter.grad is not None and _local(parameter).numel():
                    self._update(name, parameter, _local(parameter.grad), group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Bit for bit. torch's own would cast the state to each parameter's type."""
        super().load_state_dict(state_dict | {"state": {}})
        numbers = itertools.chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        for number, (_, parameter, _) in zip(numbers, self._parameters(), strict=True):
            if saved := state_dict["state"].get(number):
                self.state[parameter] = {
                    k: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in saved.items()
                }


class AdamW(_Optimizer):
    """As `torch.optim.AdamW`, and with `state_bits=8` in a quarter of its memory."""

    _rule = rules.AdamW()
    _takes_tables = True


class AdamMini(_Optimizer):
    """Adam with one second moment for each row."""

    _rule = rules.AdamMini()
    _takes_tables = True


class Muon(_Optimizer):
    """Orthogonalised momentum, scaled to the size of an AdamW update. Option: `momentum`."""

    _rule = rules.Muon()
    _options = ("momentum",)


class GaLore(_Optimizer):
    """Adam on the gradient's top singular directions. Options: `rank`, `renew_every`, `scale`."""

    _rule = low_rank.GaLore()
    _options = ("rank", "renew_every", "scale")


class GaLoreMini(_Optimizer):
    """GaLore with a block-wise second moment. Options: those of GaLore, and `error_feedback`."""

    _rule = low_rank.GaLoreMini()
    _options = ("rank", "renew_every", "scale", "error_feedback")


class Apollo(_Optimizer):
    """Each channel of the gradient, scaled by Adam on a random projection. Options: `rank`, `renew_every`, `scale`."""

    _rule = low_rank.Apollo()
    _options = ("rank", "renew_every", "scale")


class ApolloMini(_Optimizer):
    """APOLLO at rank 1, with one factor for each matrix. Options: `renew_every`, `scale`."""

    _rule = low_rank.APOLLO_MINI
    _options = ("renew_every", "scale")
