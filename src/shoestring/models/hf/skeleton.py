"""A transformers model without its weights. It asks the current call for each as it needs it.

A matrix is never handed over: the model gets a `Matrix`, whose products and look-ups go to our linears.
Shapes: B = rows, S = their length, K = a matrix's inputs, N = its outputs.
"""

import contextlib
import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from shoestring.kernels.device import HERE
from shoestring.kernels.library import is_native
from shoestring.models.hf.call import CURRENT, HEAD, Call, CannotRun, Reached, current
from shoestring.models.hf.layers import attention, dropout, experts, recurrences
from shoestring.models.hf.rows import BatchLayout

_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate|router\.\w+)$")
_THIN = 32  # a matrix with one side so many times the other is not worth rounding
_HARMLESS = {"dtype", "device", "shape", "ndim", "size", "dim", "numel", "is_cuda", "is_meta", "requires_grad"}


@dataclass(frozen=True)
class Described:
    """One of our weights."""

    shape: tuple[int, ...]
    kind: Literal["matrix", "expert", "table", "whole"]  # a table is a matrix outside the layers
    frozen: bool
    owner: str  # the model's tensor that it is, or is a part of
    offset: int = 0  # in that tensor's values
    is_transposed: bool = False  # in that tensor


class ReadsMatrix(CannotRun):
    """The model does something else with a matrix than multiply by it. It must be given whole."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it reads {name} itself")
        self.name = name


class Matrix(Tensor):
    weight_name: str
    skeleton: "Skeleton"
    is_turned = False

    @classmethod
    def of(cls, skeleton: "Skeleton", name: str, *, is_turned: bool = False) -> "Matrix":
        shape = skeleton.described[name].shape
        matrix = _placeholder(shape[::-1] if is_turned else shape).as_subclass(cls)
        matrix.weight_name = name
        matrix.skeleton = skeleton
        matrix.is_turned = is_turned
        return matrix

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        matrix = next(_matrices([*args, *kwargs.values()]))
        is_right_side = len(args) > 1 and args[1] is matrix
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if func is functional.linear and is_right_side and not matrix.is_turned:
            return matrix.skeleton.linear(matrix.weight_name, args[0], args[2] if args[2:] else kwargs.get("bias"))
        if name in ("matmul", "__matmul__") and is_right_side and matrix.is_turned:
            return matrix.skeleton.linear(matrix.weight_name, args[0], None)
        if func is functional.embedding and is_right_side and kwargs.get("max_norm") is None:
            return matrix.skeleton.lookup(matrix.weight_name, args[0], kwargs.get("padding_idx"))
        if name in ("T", "t"):
            return cls.of(matrix.skeleton, matrix.weight_name, is_turned=not matrix.is_turned)
        if name in ("to", "float") and args[0] is matrix:  # all is in float32, and on one device
            return matrix
        if name not in _HARMLESS:
            raise ReadsMatrix(matrix.weight_name)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _matrices(arguments: Sequence[object]) -> Iterator[Matrix]:
    for argument in arguments:
        if isinstance(argument, Matrix):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from _matrices(argument)


def _placeholder(shape: Sequence[int]) -> Tensor:
    """It takes no memory, and spoils whatever is computed from it."""
    return torch.full((), math.nan, device=HERE.device).expand(tuple(shape))


class _Lazy(dict[str, Any]):
    """Takes the place of a module's `_parameters` or `_buffers`."""

    def __init__(self, tensors: Mapping[str, Any], fetchers: Mapping[str, Callable[[], Tensor]]) -> None:
        super().__init__(tensors)
        self._fetchers = fetchers

    def __getitem__(self, key: str) -> Any:
        return self._fetchers[key]() if key in self._fetchers and CURRENT.get() else super().__getitem__(key)


def without_numbers(name: str) -> str:
    """The same for a weight in every layer."""
    return re.sub(r"\.\d+\.", ".*.", name)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of its outermost lists."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            if not isinstance(child, nn.Linear | nn.Embedding):
                yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


class Skeleton:
    def __init__(self, model_class: type[PreTrainedModel], config: Any, context: int, whole: Collection[str]) -> None:
        """`whole` has the matrices that the model must be given as tensors, `without_numbers`."""
        attention.register()
        with torch.device("meta"):
            self.model: Any = model_class(config).eval()
        self.pad_id: int = getattr(config.get_text_config(), "pad_token_id", None) or 0
        self.layer_names = [name for name, _ in _layers(self.model)]
        self.described: dict[str, Described] = {}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        self.aliases: dict[str, str] = {}  # each tensor's first name, which differs if it is tied
        self.integer_buffers: set[str] = set()  # that files hold, and that a call has used
        # A trace of the model gives these three.
        self.head: str | None = None
        self.tuple_sizes: list[int] = []
        self.token_wise: set[str] = set()
        self._fill_buffers()
        self._take_weights_out(whole)
        for name, layer in _layers(self.model):
            layer.forward = functools.partial(self._layer, name, layer.forward)
        modules = list(self.model.modules())
        self.dropping_modules = list(filter(dropout.has_dropout, modules))
        self._code = {sys.modules[type(module).__module__] for module in modules}
        self._arguments = inspect.signature(self.model.forward).parameters
        configs = {id(each.config): each.config for each in modules if isinstance(each, PreTrainedModel)}
        self._implementations = [(each, each._attn_implementation) for each in configs.values()]
        masks = attention.Masks(context)
        for each in configs.values():
            each.shoestring_masks = masks
            each.use_cache = False
        for module in modules:
            if hasattr(module, "layerdrop"):
                module.layerdrop = 0.0

    @property
    def cache_argument(self) -> str | None:
        return next((name for name in ("cache", "past_key_values", "cache_params") if name in self._arguments), None)

    def _fill_buffers(self) -> None:
        """As `from_pretrained` does: such tables as rotary frequencies come from the model's initialisation."""
        for module in self.model.modules():
            for key, buffer in module._buffers.items():
                if buffer is not None:
                    module._buffers[key] = torch.zeros_like(buffer, device=HERE.device)
        self.model.initialize_weights()
        self.model.tie_weights()

    def _kind(self, module_name: str, module: nn.Module, tensor: Tensor) -> Literal["matrix", "table", "whole"]:
        if tensor.ndim != 2 or not isinstance(module, nn.Linear | nn.Embedding):
            return "whole"
        if isinstance(module, nn.Embedding) or not module_name.startswith(tuple(f"{n}." for n in self.layer_names)):
            return "table"
        return "whole" if _ROUTER.search(module_name) or _THIN * min(tensor.shape) < max(tensor.shape) else "matrix"

    def _describe_experts(self, module_name: str, module: Any) -> None:
        stacks = {key: module._parameters[key] for key in experts.matrix_names(module)}
        for expert in range(len(module.down_proj)):
            for key, stack in stacks.items():
                shape = tuple(stack.shape[:0:-1] if module.is_transposed else stack.shape[1:])
                self.described[experts.expert_name(module_name, expert, key)] = Described(
                    shape, "expert", False, f"{module_name}.{key}", expert * math.prod(shape), module.is_transposed
                )
        module.forward = functools.partial(experts.experts_forward, module, module_name)

    def _take_weights_out(self, whole: Collection[str]) -> None:
        first_names: dict[int, str] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            self.aliases[name] = first_names.setdefault(id(tensor), name)
        for module_name, module in self.model.named_modules():
            stacked: Collection[str] = ()
            if experts.is_experts(module):
                self._describe_experts(module_name, module)
                stacked = experts.matrix_names(module)
            for attribute in ("_parameters", "_buffers"):
                tensors = dict(getattr(module, attribute))
                fetchers: dict[str, Callable[[], Tensor]] = {}
                for key, tensor in tensors.items():
                    name = self.aliases.get(f"{module_name}.{key}".lstrip("."))
                    if name is None:
                        continue
                    if not tensor.is_floating_point():
                        fetchers[key] = functools.partial(self._integer_buffer, name, tensor)
                        continue
                    tensors[key] = _placeholder(tensor.shape)
                    if key not in stacked:
                        kind = "whole" if without_numbers(name) in whole else self._kind(module_name, module, tensor)
                        self.described.setdefault(
                            name, Described(tuple(tensor.shape), kind, not tensor.requires_grad, name)
                        )
                        fetchers[key] = self._fetcher(name)
                vars(module)[attribute] = _Lazy(tensors, fetchers)

    def _fetcher(self, name: str) -> Callable[[], Tensor]:
        if self.described[name].kind == "whole":
            return functools.partial(self._parameter, name)
        matrix = Matrix.of(self, name)
        return lambda: matrix

    def _integer_buffer(self, name: str, buffer: Tensor) -> Tensor:
        self.integer_buffers.add(name)
        return buffer

    def _parameter(self, name: str) -> Tensor:
        call = current()
        if not call.uses(name):
            return torch.zeros((), device=HERE.device).expand(self.described[name].shape)
        value = call.values.parameter(name)
        if call.trace:
            call.trace.parameter_names[id(value)] = name
        return value

    def linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        call = current()
        if name == self.head and call.stop == HEAD and call.layers_begun == len(self.tuple_sizes):
            raise Reached(x)
        outputs, inputs = self.described[name].shape
        if not (call.uses(name) and x.numel()):
            return x.new_zeros(*x.shape[:-1], outputs)
        is_by_token = x.shape[:-1] == call.rows.shape
        skips_padding = is_by_token and name in self.token_wise
        # Q, K and V read one input. Given the same rows, they round it only once.
        # But rows that were taken under `no_grad`, as for an indexer, would cut the next product off from x.
        manner = x._version, torch.is_grad_enabled(), skips_padding
        if call.last_input is None or call.last_input[0] is not x or call.last_input[1] != manner:
            x_TK = call.rows.gather(x) if skips_padding else x.reshape(-1, inputs)
            call.last_input = x, manner, x_TK.contiguous()
        y = call.values.linear(name, call.last_input[2])
        if bias is not None:
            y = y.add_(bias)
        y = call.rows.spread(y) if skips_padding else y.view(*x.shape[:-1], outputs)
        if trace := call.trace:
            trace.token_wise.update([name] if is_by_token else [])
            if name == self.head and trace.logits_in_place is not None:
                y = torch.full_like(y, trace.logits_in_place)
            trace.last_product = name, bias, x.clone(), y.clone()
            trace.uses_before_it = len(trace.uses) - 1
        return y

    def lookup(self, name: str, ids: Tensor, padding_id: int | None) -> Tensor:
        call = current()
        width = self.described[name].shape[1]
        if not call.uses(name):
            return torch.zeros(*ids.shape, width, device=ids.device)
        y = call.values.lookup(name, ids.flatten()).view(*ids.shape, width)
        if padding_id is not None and torch.is_grad_enabled() and (is_padding := ids == padding_id).any():
            return y.detach().where(is_padding[..., None], y)  # as in torch, that row has no gradient
        return y

    def _layer(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Layers before the call's start are left out, and the call ends at its stop."""
        call = current()
        number = call.layers_begun
        hidden_states = args[0] if args else kwargs.get("hidden_states")
        if number == 0:
            call.pass_cut(0, hidden_states)
        call.layers_begun += 1
        if number < call.start:
            result = call.x if number == call.start - 1 else hidden_states
            size = self.tuple_sizes[number]
            return (result, *(None for _ in range(size - 1))) if size else result
        if number == call.start == 0 and args:
            args = (call.x, *args[1:])
        elif number == call.start == 0:
            kwargs["hidden_states"] = call.x
        result = original(*args, **kwargs)
        is_tuple = isinstance(result, tuple | list)
        if call.trace:
            call.trace.layers.append(name)
            call.trace.tuple_sizes.append(len(result) if is_tuple else 0)
        call.pass_cut(number + 1, result[0] if is_tuple else result)
        return result

    def run(self, call: Call, ids_T: Tensor, *, drops: bool = False, **options: Any) -> Any:
        """Return the hidden states at the call's stop, or the model's own output if it has none."""
        layout = call.rows.layout
        for config, own in self._implementations:
            config._attn_implementation_internal = attention.IMPLEMENTATION if layout is BatchLayout.PACKED else own
        inputs: dict[str, Any] = call.rows.model_inputs(ids_T, self.pad_id)
        with contextlib.ExitStack() as stack:
            stack.callback(CURRENT.reset, CURRENT.set(call))
            stack.enter_context(
                recurrences.replacing(self._code, native=is_native() and layout is not BatchLayout.SINGLE)
            )
            if drops:
                seed = 0 if call.dropout_seeds_T is None else int(call.dropout_seeds_T[0]) % 2**32
                stack.enter_context(dropout.dropping(self.dropping_modules, seed))
            try:
                return self.model(**inputs | options)
            except Reached as reached:
                return reached.hidden_states
            finally:
                call.last_input = None
