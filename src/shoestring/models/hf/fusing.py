"""Our own stages for the layers of well-known families, under the names that their weights have in transformers.

The table says where a family keeps its parts, and the model says what its numbers are. The result is only a proposal:
a layer gets it once the trial has seen it compute what the layer does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from shoestring.kernels.activations import Activation
from shoestring.kernels.mixers.attention import Heads
from shoestring.models.hf.skeleton import Skeleton
from shoestring.models.native.blocks import Attention, FinalNorm, GatedMLP, HalfBlock
from shoestring.models.native.hybrid import DeltaRule, GatedAttention, GatedDeltaNet, ShortConvolution
from shoestring.models.native.rope import GivenRope
from shoestring.models.stage import Stage
from shoestring.nn.linear import Biased, Linear, Scaled
from shoestring.nn.norms import Norm
from shoestring.nn.weights import Weight


class Family(NamedTuple):
    """The names of a layer's modules. The last of several matrices makes the output, and the others are joined."""

    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")  # before the mixer, and before the MLP
    post_norms: tuple[str, ...] = ()  # after each
    attention: str = "self_attn"
    attention_matrices: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    head_norms: tuple[str, ...] = ()
    is_gated: bool = False  # its attention
    mlp: str = "mlp"
    mlp_matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    gain_offset: float = 0.0
    centres: bool = False  # its norms are LayerNorms


# By the class of the layer. Only those whose code has been read: a short trial cannot see all that a long text meets.
_FAMILIES = {
    "Gemma3DecoderLayer": Family(
        norms=("input_layernorm", "pre_feedforward_layernorm"),
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        head_norms=("q_norm", "k_norm"),
        gain_offset=1.0,
    ),
    "GraniteDecoderLayer": Family(),
    "GraniteMoeHybridDecoderLayer": Family(mlp="shared_mlp", mlp_matrices=("input_linear", "output_linear")),
    "Lfm2DecoderLayer": Family(
        norms=("operator_norm", "ffn_norm"),
        attention_matrices=("q_proj", "k_proj", "v_proj", "out_proj"),
        head_norms=("q_layernorm", "k_layernorm"),
        mlp="feed_forward",
        mlp_matrices=("w1", "w3", "w2"),
    ),
    "ModernBertEncoderLayer": Family(
        norms=("attn_norm", "mlp_norm"),
        attention="attn",
        attention_matrices=("Wqkv", "Wo"),
        mlp_matrices=("Wi", "Wo"),
        centres=True,
    ),
    "Phi3DecoderLayer": Family(attention_matrices=("qkv_proj", "o_proj"), mlp_matrices=("gate_up_proj", "down_proj")),
    "Qwen3_5DecoderLayer": Family(head_norms=("q_norm", "k_norm"), is_gated=True, gain_offset=1.0),
    "SmolLM3DecoderLayer": Family(),
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_FIXED_ROPES = ("default", "linear", "llama3", "yarn", "longrope")  # no text reaches the last one's long factors


class Parts(Protocol):
    """By the weights' names."""

    def weight(self, name: str) -> Weight: ...

    def joined(self, names: Sequence[str]) -> Linear: ...


@dataclass(frozen=True)
class _Modules:
    """Those below one of the model's, as our norms and linears."""

    skeleton: Skeleton
    parts: Parts
    family: Family
    prefix: str

    @property
    def own(self) -> Any:
        return self.skeleton.model.get_submodule(self.prefix)

    def below(self, name: str) -> "_Modules":
        return replace(self, prefix=f"{self.prefix}.{name}")

    def weight(self, name: str) -> Weight:
        return self.parts.weight(f"{self.prefix}.{name}")

    def _has_bias(self, name: str) -> bool:
        return f"{self.prefix}.{name}.bias" in self.skeleton.described

    def norm(self, name: str) -> Norm:
        module = self.own.get_submodule(name)
        gain = self.weight(f"{name}.weight")
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        bias = self.weight(f"{name}.bias") if self._has_bias(name) else None
        return Norm(gain, eps, bias, self.family.centres, self.family.gain_offset)

    def linear(self, *names: str) -> Linear:
        linear = self.parts.joined([f"{self.prefix}.{name}.weight" for name in names])
        return Biased(linear, [self.weight(f"{name}.bias") for name in names]) if self._has_bias(names[0]) else linear

    def products(self, names: Sequence[str], multiplier: float = 1.0) -> tuple[Linear, Linear]:
        out_proj = self.linear(names[-1])
        return self.linear(*names[:-1]), out_proj if multiplier == 1 else Scaled(out_proj, multiplier)


def _delta_net(norm: Norm, mixer: _Modules) -> GatedDeltaNet:
    own = mixer.own
    rule = DeltaRule(
        own.num_k_heads,
        own.head_k_dim,
        own.num_v_heads,
        own.head_v_dim,
        rates=mixer.linear("in_proj_b", "in_proj_a"),
        taps=mixer.weight("conv1d.weight"),
        log_decay=mixer.weight("A_log"),
        step_bias=mixer.weight("dt_bias"),
        norm=replace(mixer.norm("norm"), offset=0.0),
    )
    return GatedDeltaNet(norm, *mixer.products(("in_proj_qkv", "in_proj_z", "out_proj")), rule)


@dataclass(frozen=True)
class FusedLayer:
    name: str
    family: Family
    activation: Activation
    attention: tuple[Heads, GivenRope] | None = None

    def _mixer(self, layer: _Modules, multiplier: float) -> HalfBlock:
        family = self.family
        norm = layer.norm(family.norms[0])
        if self.attention:
            mixer = layer.below(family.attention)
            head_norms = [mixer.norm(name) for name in family.head_norms]
            return (GatedAttention if family.is_gated else Attention)(
                norm,
                *mixer.products(family.attention_matrices, multiplier),
                *self.attention,
                (head_norms[0], head_norms[1]) if head_norms else None,
            )
        if hasattr(layer.own, "linear_attn"):
            return _delta_net(norm, layer.below("linear_attn"))
        mixer = layer.below("conv")
        return ShortConvolution(norm, *mixer.products(("in_proj", "out_proj")), mixer.weight("conv.weight"))

    def stages(self, skeleton: Skeleton, parts: Parts) -> Sequence[Stage]:
        family = self.family
        layer = _Modules(skeleton, parts, family, self.name)
        multiplier = getattr(layer.own, "residual_multiplier", 1.0)
        mlp = GatedMLP(
            layer.norm(family.norms[1]),
            *layer.below(family.mlp).products(family.mlp_matrices, multiplier),
            self.activation,
        )
        halves = self._mixer(layer, multiplier), mlp
        for half, name in zip(halves, family.post_norms, strict=False):
            half.with_post_norm(layer.norm(name))
        return halves


@dataclass(frozen=True)
class FusedNorm:
    """The one before the head."""

    name: str
    family: Family
    scale: float  # of the logits

    def stages(self, skeleton: Skeleton, parts: Parts) -> Sequence[Stage]:
        parent, _, own = self.name.rpartition(".")
        return [FinalNorm(replace(_Modules(skeleton, parts, self.family, parent).norm(own), scale=self.scale))]


Fused = FusedLayer | FusedNorm


def _rope(rotary: Any, layer_type: str, amplitude: float) -> GivenRope | None:
    """As the model's rotary module has it. Some models have one for each type of layer."""
    is_by_type = isinstance(rotary.rope_type, dict)
    prefix = f"{layer_type}_" if is_by_type else ""
    kind = rotary.rope_type[layer_type] if is_by_type else rotary.rope_type
    frequencies = tuple(getattr(rotary, f"{prefix}original_inv_freq").tolist())
    rope = GivenRope(frequencies, amplitude * getattr(rotary, f"{prefix}attention_scaling"))
    return rope if kind in _FIXED_ROPES else None


def family_of(skeleton: Skeleton, layer_name: str) -> Family | None:
    return _FAMILIES.get(type(skeleton.model.get_submodule(layer_name)).__name__)


def proposals(skeleton: Skeleton, name: str, heads: Heads | None) -> Iterator[FusedLayer]:
    """For the layer of that name. `heads` are those of its attention, if it has any."""
    stack_name, _, number = name.rsplit(".", 2)
    stack = skeleton.model.get_submodule(stack_name)
    config = stack.config
    family = family_of(skeleton, name)
    activation = _ACTIVATIONS.get(getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu"))
    if not (family and activation):
        return
    fused = FusedLayer(name, family, activation)
    if heads is None:
        yield fused
        return
    # Queries and keys both turn, so the table's amplitude can carry the model's own scale of the scores.
    scaling = getattr(skeleton.model.get_submodule(f"{name}.{family.attention}"), "scaling", heads.size**-0.5)
    amplitude = (scaling * heads.size**0.5) ** 0.5
    layer_type = config.layer_types[int(number)] if getattr(config, "layer_types", None) else ""
    if stack.rotary_emb is not None and (rope := _rope(stack.rotary_emb, layer_type, amplitude)):
        yield replace(fused, attention=(heads, rope))
    yield replace(fused, attention=(heads, GivenRope((0.0,) * (heads.size // 2), amplitude)))
