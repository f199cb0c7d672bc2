"""BERT and RoBERTa, with the tensor names that transformers uses."""

import functools

import torch

from shoestring.kernels.mixers.attention import Heads
from shoestring.models.head import LogitHead, PoolingHead, Transform
from shoestring.models.layer_factory import LayerFactory
from shoestring.models.native.blocks import MLP, Attention, Embedding, with_dropouts
from shoestring.models.stage import Head, Stage
from shoestring.nn.layers import gelu
from shoestring.nn.norms import Norm
from shoestring.nn.weights import Weight

# The transform's product, its norm and the logits' bias; the pooling product and the logits'.
_TOKEN_HEADS = {
    "bert": ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions"),
    "roberta": ("lm_head.dense", "lm_head.layer_norm", "lm_head"),
}
_LABEL_HEADS = {"bert": ("bert.pooler.dense", "classifier"), "roberta": ("classifier.dense", "classifier.out_proj")}


def _head(parts: LayerFactory, norm: Norm, embedding: Weight) -> Head:
    config = parts.config
    width = parts.config.shape.width
    if config.head == "embedding":
        return PoolingHead(norm, width, config.pooling)
    if config.head == "token_classification":
        linear = parts.output(parts.table("classifier", len(config.labels)), "classifier")
        return LogitHead(norm, linear, dropout=parts.dropouts.classifier)
    if config.labels:
        pooling, logits = _LABEL_HEADS[config.family]
        dropout = parts.dropouts.classifier
        dropouts = dropout if config.family == "roberta" else 0.0, dropout
        transform = Transform(parts.output(parts.table(pooling, width), pooling), torch.tanh, dropouts=dropouts)
        return LogitHead(norm, parts.output(parts.table(logits, len(config.labels)), logits), transform)
    dense, inner_norm, logits = _TOKEN_HEADS[config.family]
    activation = functools.partial(gelu, approximate=config.gelu if config.family == "bert" else "none")
    linear = parts.output(parts.table(dense, width), dense)
    return LogitHead(
        norm,
        parts.output(embedding, logits),
        Transform(linear, activation, parts.norm(inner_norm, width, centred=True)),
    )


def bert_stages(parts: LayerFactory) -> tuple[list[Stage], Head]:
    config = parts.config
    shape = parts.config.shape
    width = parts.config.shape.width
    tables = f"{config.family}.embeddings"
    norm = functools.partial(parts.norm, size=width, centred=True)
    heads = Heads(shape.heads, shape.heads, shape.head_size, causal=config.generates)
    embedding = parts.vocabulary(f"{tables}.word_embeddings")
    positions = parts.table(f"{tables}.position_embeddings", config.first_position + config.context)
    types = parts.table(f"{tables}.token_type_embeddings", config.token_types)
    body: list[Stage] = [Embedding(embedding, positions, types, first_position=config.first_position)]
    last = norm(f"{tables}.LayerNorm")
    for layer in (f"{config.family}.encoder.layer.{index}" for index in range(shape.layers)):
        attention = Attention(
            last,
            parts.linear(f"{layer}.attention.self", width, dict.fromkeys(("query", "key", "value"), width)),
            parts.linear(f"{layer}.attention.output", width, {"dense": width}, is_out_proj=True),
            heads,
            config.rope,
        )
        mlp = MLP(
            norm(f"{layer}.attention.output.LayerNorm"),
            parts.linear(f"{layer}.intermediate", width, {"dense": shape.ff}),
            parts.linear(f"{layer}.output", shape.ff, {"dense": width}, is_out_proj=True),
            functools.partial(gelu, approximate=config.gelu),
        )
        attention.is_normed = mlp.is_normed = True
        attention.input_dropout = 0.0 if body[1:] else parts.dropouts.embedding
        body = [*body, attention, mlp]
        last = norm(f"{layer}.output.LayerNorm")
    return with_dropouts(body, parts.dropouts), _head(parts, last, embedding)
