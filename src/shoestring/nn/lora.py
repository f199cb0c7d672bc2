"""Low-rank adapters beside frozen matrices (LoRA, Hu et al. 2021): W x + (alpha / rank) B A x.

Shapes: T = tokens, K = inputs, N = outputs, R = rank.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from shoestring.nn.linear import DenseLinear, Extended, Linear, LinearBytes, SavedInput
from shoestring.nn.weights import Weight, WeightCache
from shoestring.settings.run_config import Lora
from shoestring.store.tensor_files import Spec


def adapter_names(matrix: str) -> tuple[str, str]:
    """Those of A and of B, as PEFT has them."""
    module = matrix.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def adapter_weights(matrix: str, inputs: int, outputs: int, rank: int) -> tuple[Weight, Weight]:
    """A, with PEFT's spread, and B, which starts at zero."""
    down, up = adapter_names(matrix)
    return (
        Weight(Spec(down, (rank, inputs)), "matrix", std=(3 * inputs) ** -0.5),
        Weight(Spec(up, (outputs, rank)), "matrix", std=0.0),
    )


class _Adapter(nn.Module):
    def __init__(self, name: str, inputs: int, columns: slice, rank: int) -> None:
        super().__init__()
        down, up = adapter_weights(name, inputs, columns.stop - columns.start, rank)
        self.down = DenseLinear([down])
        self.up = DenseLinear([up])
        self.columns = columns


class LoraLinear(Extended):
    def __init__(self, inner: Linear, targets: Sequence[Weight], lora: Lora) -> None:
        chosen = ((matrix, columns) for matrix, columns in inner.columns() if matrix in targets)
        adapters = [_Adapter(matrix.spec.name, inner.inputs, columns, lora.rank) for matrix, columns in chosen]
        super().__init__(inner, [weight for a in adapters for weight in (*a.down.weights, *a.up.weights)])
        self._adapters = adapters
        self._scale = lora.alpha / lora.rank
        self._rank = lora.rank

    def flops(self, tokens: int) -> int:
        return self.inner.flops(tokens) + sum(a.down.flops(tokens) + a.up.flops(tokens) for a in self._adapters)

    def memory(self, tokens: int) -> LinearBytes:
        widest = max(self.inputs, *(adapter.up.outputs for adapter in self._adapters))
        inner = self.inner.memory(tokens)
        return inner._replace(work=max(inner.work, 4 * tokens * (widest + 2 * self._rank)))

    def _narrow(self, adapter: _Adapter, saved: SavedInput, weight_cache: WeightCache) -> SavedInput:
        return (adapter.down.forward(saved, weight_cache).mul_(self._scale),)

    def forward(self, saved: SavedInput, weight_cache: WeightCache) -> Tensor:
        y_TN = self.inner.forward(saved, weight_cache)
        for adapter in self._adapters:
            y_TN[:, adapter.columns].add_(adapter.up.forward(self._narrow(adapter, saved, weight_cache), weight_cache))
        return y_TN

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        dx_TK = self.inner.backward(saved, dy_TN, weight_cache)
        for adapter in self._adapters:
            dh_TR = adapter.up.backward(
                self._narrow(adapter, saved, weight_cache), dy_TN[:, adapter.columns], weight_cache
            )
            dx_TK.add_(adapter.down.backward(saved, dh_TR.mul_(self._scale), weight_cache))
        return dx_TK
