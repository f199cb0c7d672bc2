"""BERT, RoBERTa and XLM-RoBERTa, as embedding models and rerankers. A file of any of them is read as a BERT."""

import numpy as np
from gguf import PoolingType

from shoestring.models.gguf.table.architecture import (
    Architecture,
    Derived,
    Fixed,
    Key,
    Metadata,
    Options,
    Place,
    Tensors,
    require,
)
from shoestring.models.gguf.table.common import BLOCKS, FEED_FORWARD
from shoestring.models.gguf.table.header import Header
from shoestring.models.pooling import SENTENCE_FILES, Pooling, sentence_files

_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_NORMALIZES = "normalize_embeddings"  # Ollama's key; llama.cpp normalizes unless it is asked not to


def _write_tables(options: Options) -> Metadata:
    return {"context_length": options["max_position_embeddings"] - options["first_position"]}


def _read_tables(header: Header, _options: Options) -> Options:
    return {
        "vocab_size": header.shape("token_embd.weight")[0],
        "max_position_embeddings": header.size("context_length"),
        "type_vocab_size": header.file.metadata.typed("tokenizer.ggml.token_type_count", int),
    }


def _write_head(options: Options) -> Metadata:
    metadata: Metadata = {"attention.causal": False}
    if options["head"] == "reranking":
        # llama.cpp gives every token the first type, so such a model would rank otherwise there.
        require(options["type_vocab_size"] == 1, "token types that tell a passage from a query")
        return metadata | {"pooling_type": int(PoolingType.RANK)}
    require(options["head"] == "embedding", f"a {options['head']} head")
    pooling: Pooling = options["pooling"]
    require(not pooling.unsupported, pooling.unsupported or "")
    require(pooling.mode in _POOLINGS, f"{pooling.mode} pooling")
    require(pooling.includes_prompt or not any(dict(pooling.prompts).values()), "pooling that leaves out its prompt")
    return metadata | {"pooling_type": int(_POOLINGS[pooling.mode]), _NORMALIZES: pooling.normalizes}


def _read_head(header: Header, options: Options) -> Options:
    if header.typed("attention.causal", bool, True):
        raise header.unsupported("a causal BERT")
    if header.has("cls.output.weight"):
        if options["type_vocab_size"] > 1:
            raise header.unsupported("a reranker whose token types llama.cpp leaves out")
        return {"architectures": ["BertForSequenceClassification"], "id2label": {0: "LABEL_0"}}
    kind = header.typed("pooling_type", int, 0)
    mode = next((mode for mode in _POOLINGS if _POOLINGS[mode] == kind), None)
    if mode is None:
        raise header.unsupported(f"pooling_type = {kind}")
    pooling = Pooling(mode, header.typed(_NORMALIZES, bool, True))
    files = sentence_files(pooling, options["hidden_size"], options["max_position_embeddings"], lacks_pooler=True)
    return {"architectures": ["BertModel"], SENTENCE_FILES: files}


def _tensors(options: Options) -> Tensors:
    first = options["first_position"]  # RoBERTa keeps the rows before it for padding
    return {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": Place("position_embd", rows=lambda count: np.arange(first, count)),
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
        "pooler.dense": "cls",
        "classifier": "cls.output",
        "classifier.dense": "cls",
        "classifier.out_proj": "cls.output",
    }


BERT = Architecture(
    "bert",
    ("bert", "roberta", "xlm-roberta"),
    (
        BLOCKS,
        FEED_FORWARD,
        Key("embedding_length", "hidden_size"),
        Key("attention.head_count", "num_attention_heads"),
        Key("attention.layer_norm_epsilon", "layer_norm_eps", float),
        Fixed("hidden_act", "gelu", same=("gelu_new", "gelu_pytorch_tanh")),
        Fixed("position_embedding_type", "absolute", same=(None,)),
        Derived(_write_tables, _read_tables),
        Derived(_write_head, _read_head),
    ),
    _tensors,
)
