"""The token mixers of LFM2 and Qwen3.5. Shapes: T = tokens, D = width, C = channels, K = taps, H = heads."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from shoestring.kernels.mixers.recurrence import Steps, scratch_floats
from shoestring.models.kv_cache import KVCache
from shoestring.models.native.blocks import Attention, HalfBlock
from shoestring.models.stage import Context, Cost
from shoestring.nn import hybrid
from shoestring.nn.layers import activation
from shoestring.nn.linear import Linear, PrequantizedInput
from shoestring.nn.norms import Norm
from shoestring.nn.weights import Weight


class GatedAttention(Attention):
    """A gate follows each head's query, and its sigmoid multiplies the head's output."""

    def mix(self, joined: Tensor, context: Context, prequantized: PrequantizedInput | None) -> Tensor:
        qkv, gates = hybrid.split_gates(joined, self.heads.queries, self.heads.size)
        return activation("sigmoid", gates, super().mix(qkv, context, prequantized))

    def cost(self, sequences: int, seq: int) -> Cost:
        cost = super().cost(sequences, seq)
        tokens = sequences * seq
        return replace(
            cost, kept=cost.kept + 4 * tokens * self.out_proj.inputs, work=cost.work + 4 * tokens * self.in_proj.outputs
        )


class ShortConvolution(HalfBlock):
    """LFM2's convolution, between two gates."""

    shares_prefixes = False

    def __init__(self, norm: Norm, in_proj: Linear, out_proj: Linear, taps: Weight) -> None:
        super().__init__(norm, in_proj, out_proj, [taps])
        self.taps = taps

    def mix(self, joined: Tensor, context: Context, prequantized: PrequantizedInput | None) -> Tensor:
        weight_KC = hybrid.parameter(self.taps, context.weight_cache, joined).T.contiguous()
        if not isinstance(context.cache, KVCache):
            return hybrid.gated_convolution(joined, weight_KC, context.positions_T)
        before_TC, after_TC, x_TC = joined.chunk(3, dim=1)
        gated_TC = hybrid.product(before_TC, x_TC)
        return context.cache.convolve(self, gated_TC, weight_KC, context.positions_T).mul_(after_TC)

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens = sequences * seq
        return self._cost(tokens, mixing=12 * tokens * self.out_proj.inputs)


class DeltaRule(NamedTuple):
    """What a gated DeltaNet has between its two products."""

    groups: int  # of heads that share a query and a key
    key_size: int
    heads: int
    value_size: int
    rates: Linear  # from the normed input: how much each head writes, and then how fast it forgets
    taps: Weight
    log_decay: Weight
    step_bias: Weight
    norm: Norm  # of each head's output


class GatedDeltaNet(HalfBlock):
    """Yang et al. 2024. `in_proj` gives the queries, the keys, the values and the output's gates."""

    shares_prefixes = False

    def __init__(self, norm: Norm, in_proj: Linear, out_proj: Linear, rule: DeltaRule) -> None:
        between = *rule.rates.weights, rule.taps, rule.log_decay, rule.step_bias, rule.norm.gain
        super().__init__(norm, in_proj, out_proj, between)
        self.rule = rule
        self._channels = rule.groups * rule.key_size, rule.groups * rule.key_size, rule.heads * rule.value_size

    def _convolved(self, parts: list[Tensor], context: Context) -> list[Tensor]:
        weight_CK = hybrid.parameter(self.rule.taps, context.weight_cache, parts[0])
        results = []
        for number, (x_TC, own_CK) in enumerate(zip(parts, weight_CK.split(self._channels), strict=True)):
            arguments = x_TC, own_CK.T.contiguous(), context.positions_T
            if isinstance(context.cache, KVCache):
                y_TC = context.cache.convolve((self, number), *arguments)
            else:
                y_TC = hybrid.convolution(*arguments)
            results.append(activation("silu", y_TC))
        return results

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        rule = self.rule
        weight_cache = context.weight_cache
        tokens = len(x_TD)
        h_TD, skip_TD = self.norm(x_TD, weight_cache)
        *qkv, gates = hybrid.split_columns(self.in_proj(h_TD, weight_cache), [*self._channels, self._channels[2]])
        q, k, v = self._convolved(qkv, context)
        write_TH, step_TH = rule.rates(h_TD, weight_cache).chunk(2, dim=1)
        step_TH = functional.softplus(step_TH + hybrid.parameter(rule.step_bias, weight_cache, x_TD))
        steps = Steps(
            hybrid.to_length(q.view(tokens, rule.groups, -1), rule.key_size**-0.5),
            hybrid.to_length(k.view(tokens, rule.groups, -1), 1.0),
            v.view(tokens, rule.heads, -1),
            (-hybrid.parameter(rule.log_decay, weight_cache, x_TD).exp() * step_TH).exp(),
            write_TH.sigmoid().contiguous(),
        )
        if isinstance(context.cache, KVCache):
            y = context.cache.recur(self, steps, context.positions_T)
        else:
            y = hybrid.recurrence(steps, context.positions_T)
        y, _ = rule.norm(y.flatten(0, 1), weight_cache)
        return self.out_proj(activation("silu", gates, y.view(tokens, -1)), weight_cache, onto=skip_TD)

    def cost(self, sequences: int, seq: int) -> Cost:
        rule = self.rule
        tokens = sequences * seq
        keys, _, values = (4 * tokens * channels for channels in self._channels)
        convolved = 2 * keys + values
        rates = rule.rates.memory(tokens)
        x = 4 * tokens * self.in_proj.inputs
        cost = self._cost(
            tokens,
            mixing=2 * convolved + values + x + rates.work + 4 * scratch_floats(seq, rule.key_size),
            kept=2 * convolved + 2 * keys + 2 * values + rates.saved,
            unpooled=x + 40 * tokens * rule.heads + rates.unpooled,
            attention_flops=12 * tokens * rule.heads * rule.key_size * rule.value_size,
        )
        return replace(
            cost,
            derived=cost.derived + rates.derived,
            packed=cost.packed + rates.packed,
            cached=cost.cached + rates.cached,
            row_bytes=cost.row_bytes + 6 * convolved,
        )
