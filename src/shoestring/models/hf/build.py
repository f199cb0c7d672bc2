"""From the config of a transformers model to a model of ours."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoestring.errors import InputError
from shoestring.models.head import LogitHead
from shoestring.models.hf.config import staging_of
from shoestring.models.hf.generating import WholeBody
from shoestring.models.hf.skeleton import Described
from shoestring.models.hf.stages import Components, HFStage
from shoestring.models.hf.trial.staging import Staging
from shoestring.models.layer_factory import EXPERTS, LayerFactory
from shoestring.models.stage import Model, Stage
from shoestring.nn.linear import Biased, DenseLinear, Linear, SoftCapped
from shoestring.nn.weights import Weight


def is_of_head(staging: Staging, name: str) -> bool:
    """Whether a model that was published for other work may lack it."""
    return not name.startswith(f"{staging.skeleton.model.base_model_prefix}.") or ".pooler." in name


def _weight(parts: LayerFactory, staging: Staging, name: str, described: Described) -> Weight:
    shape = described.shape
    options = {"is_head": is_of_head(staging, name), "is_buffer": described.frozen}
    if len(shape) < 2:
        return parts.weight(name, shape or (1,), "bias" if name.endswith("bias") else "gain", **options)
    if described.kind in ("matrix", "expert"):
        return parts.packed(parts.weight(name, shape, "matrix", parts.std, **options))
    weight = parts.weight(name, (shape[0], math.prod(shape[1:])), "embedding", parts.std, **options)
    return parts.packed(weight) if described.kind == "table" and shape[0] >= parts.config.shape.vocab else weight


def _linear(parts: LayerFactory, described: Described, weights: Mapping[str, Weight]) -> Linear:
    """Of matrices that are of one kind and in one module."""
    if described.kind == "table":
        return parts.dense(list(weights.values()))
    if described.kind == "whole":
        return DenseLinear(list(weights.values()))
    modules = {name: name.removesuffix(".weight").rpartition(".") for name in weights}
    targets = {EXPERTS if described.kind == "expert" else modules[name][2]: each for name, each in weights.items()}
    return parts.adapted(parts.block_linear(list(weights.values())), next(iter(modules.values()))[0], targets)


@dataclass(frozen=True)
class _FusedParts:
    factory: LayerFactory
    described: Mapping[str, Described]
    weights: Mapping[str, Weight]

    def weight(self, name: str) -> Weight:
        return self.weights[name]

    def joined(self, names: Sequence[str]) -> Linear:
        return _linear(self.factory, self.described[names[0]], {name: self.weights[name] for name in names})


def hf_model(parts: LayerFactory) -> Model:
    config = parts.config
    staging = staging_of(config)
    described = staging.skeleton.described
    form = staging.head
    if described[form.matrix].kind == "whole":
        raise InputError(f"the head of a {config.family} model cannot be held in tiles.\nChoose another model.")
    names = dict.fromkeys(filter(None, [*staging.whole.weights, form.matrix, form.bias]))
    weights = {name: _weight(parts, staging, name, described[name]) for name in names}
    linears = {n: _linear(parts, described[n], {n: weights[n]}) for n in names if described[n].kind != "whole"}
    components = Components(weights, linears)
    head = Biased(linears[form.matrix], [weights[form.bias]]) if form.bias else linears[form.matrix]
    drops = config.applies_dropout and staging.has_dropout
    fused = {} if drops else staging.fused
    body: list[Stage] = []
    for span in staging.spans:
        if span in fused:
            body += fused[span].stages(staging.skeleton, _FusedParts(parts, described, weights))
        else:
            body.append(HFStage(staging, span, components, drops=drops))
    # After the embedding, our own stages take a cache one at a time, and their passes can be replayed.
    writes_by_stage = staging.cache.is_ours and all(span in fused for span in staging.spans[1:])
    is_plain = all(stage.shares_prefixes for stage in body) and len(set(staging.widths)) == 1
    return Model(
        body,
        LogitHead(None, SoftCapped(head, form.cap) if form.cap else head),
        max(staging.widths),
        staging.cache.bytes_per_token,
        parts.precision,
        shares_prefixes=is_plain and not (config.is_encoder or drops or staging.balancing),
        has_dropout=drops,
        balancing=staging.balancing,
        whole_body=None if writes_by_stage else WholeBody(staging, components),
        has_kv_cache=staging.cache.is_ours,
        state_bytes=staging.cache.state_bytes,
        has_experts=any(described[name].kind == "expert" for name in names),
    )
