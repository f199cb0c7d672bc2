"""All that decides what a model computes, beside its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from shoestring.errors import InputError
from shoestring.models.native.rope import Rope
from shoestring.models.pooling import Pooling
from shoestring.runs.record import HeadKind
from shoestring.settings.growth.model_shape import Factors, ModelShape
from shoestring.settings.presets import Shape
from shoestring.settings.run_config import Lora, RunConfig

# The end of the name of each head's class in transformers, as in BertForMaskedLM and AutoModelForMaskedLM.
HEAD_CLASSES: dict[HeadKind, str] = {
    "causal_lm": "ForCausalLM",
    "masked_lm": "ForMaskedLM",
    "token_classification": "ForTokenClassification",
    "embedding": "Model",
    "sequence_classification": "ForSequenceClassification",
    "multi_label_classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "reranking": "ForSequenceClassification",
}


class TargetScale(NamedTuple):
    """In a run, a regression's head gives (target - mean) / std. An export has both in its weights."""

    mean: float = 0.0
    std: float = 1.0


class Dropouts(NamedTuple):
    """Of one of our families: the shares that its config asks for."""

    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0
    classifier: float = 0.0


@dataclass(frozen=True)
class ModelConfig:
    shape: Shape
    context: int  # tokens that it was made for
    ternary: bool = False
    eps: float = 1e-5
    rope: Rope = field(default_factory=Rope)
    family: str = "llama"  # transformers' `model_type`
    biased: frozenset[str] = frozenset()  # the matrices that have a bias, by the last part of their names
    gelu: str = "tanh"  # GPT-2's approximation, or "none"
    limit: int | None = None  # tokens past which it would not compute what transformers does
    window: int = 0  # of sliding attention
    full_layers: frozenset[int] = frozenset()  # those that have no window
    dropouts: Dropouts = field(default_factory=Dropouts)
    applies_dropout: bool = False
    hf_kind: Literal["decoder", "encoder"] | None = None  # if it is of no family of ours
    lora: Lora | None = None
    factors: Factors | None = None
    fully_ternary: bool = False  # embedding and head too, and all with a scale for each group of weights
    hadamard: int = 0  # bits of the activations, if the blocks' last products transform theirs
    head: HeadKind = "causal_lm"
    labels: tuple[str, ...] = ()  # the head's outputs, if they are no tokens
    pooling: Pooling = field(default_factory=Pooling)  # of an embedding model
    has_sigmoid: bool = True  # a reranker's score is the sigmoid of its logit
    target_scale: TargetScale = field(default_factory=TargetScale)
    token_types: int = 2  # an encoder's; the second is for the second text of a pair
    first_position: int = 0  # RoBERTa keeps the rows before it for padding
    base_bits: int = 32  # under LoRA: 8 or 4 packs the frozen matrices of a float base
    ggml_types: Mapping[str, str] = field(default_factory=dict, hash=False)  # of a GGUF file's matrices, by our names
    source: Mapping[str, Any] | None = field(default=None, compare=False)  # a published model's config.json

    @property
    def uses_transformers(self) -> bool:
        return self.hf_kind is not None

    @property
    def max_seq_len(self) -> int:
        """Tokens that it was made for, and that it can be run on."""
        return min(self.context, self.limit or self.context)

    @property
    def max_input_len(self) -> int:
        """The same, or less if an embedding model says so."""
        own = self.pooling.max_length if self.head == "embedding" else None
        return min(self.max_seq_len, own or self.max_seq_len)

    @property
    def has_token_types(self) -> bool:
        """Whether it tells the two texts of a pair apart by them."""
        return self.is_encoder and self.token_types > 1 and HEAD_CLASSES[self.head] == "ForSequenceClassification"

    @property
    def unwindowed_seq_len(self) -> int:
        """The same for code that lets every token see all before it."""
        return min(self.max_seq_len, self.window or self.max_seq_len)

    @property
    def needs_base(self) -> bool:
        """Whether a checkpoint may lack some of the model: frozen weights, buffers, or a vision tower."""
        return bool(self.lora or self.uses_transformers)

    @property
    def is_encoder(self) -> bool:
        return self.hf_kind == "encoder" if self.uses_transformers else self.family in ("bert", "roberta")

    @property
    def generates(self) -> bool:
        """Whether it predicts the next token."""
        return self.head == "causal_lm"

    @property
    def stores_transposed(self) -> bool:
        """Whether the files hold its blocks' matrices as [inputs, outputs]."""
        return self.family == "gpt2" and not self.uses_transformers

    @property
    def is_packed(self) -> bool:
        """Whether its frozen matrices are held in 8 bits or fewer, and multiplied in 8."""
        return self.base_bits != 32 or bool(self.ggml_types)

    @property
    def is_standard(self) -> bool:
        """Whether its tensors are those that transformers expects, with nothing to merge or multiply out."""
        return not (self.lora or self.factors) and self.target_scale == TargetScale()

    @property
    def standard(self) -> Self:
        return replace(self, lora=None, factors=None, base_bits=32, ggml_types={})

    def with_shape(self, model_shape: ModelShape) -> Self:
        return replace(self, shape=model_shape.shape, eps=model_shape.eps, factors=model_shape.factors)

    def with_head(self, head: HeadKind, labels: Sequence[str], config: RunConfig) -> Self:
        """With the head of that run."""
        return replace(
            self,
            head=head,
            labels=tuple(labels),
            pooling=self.pooling.for_run(config.seq, config.query_prompt, config.passage_prompt),
            target_scale=TargetScale(config.target_mean or 0.0, config.target_std or 1.0),
        )

    def for_seq(self, seq: int) -> Self:
        if self.limit and seq > self.limit:
            raise InputError(f"--seq {seq} is more than the {self.limit:,} tokens that this model can see.\nLower it.")
        return replace(self, context=max(self.context, seq))
