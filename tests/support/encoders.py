"""Tiny random encoders with a WordPiece tokenizer, saved as their publishers save them, and data for their tasks."""

import json
import random
import string

import tokenizers
import torch
import transformers

TOPICS = {
    "cards": ["card", "pin", "wallet", "chip"],
    "parcels": ["parcel", "box", "courier", "stamp"],
    "login": ["password", "account", "code", "email"],
    "trains": ["train", "ticket", "seat", "station"],
}
FILLERS = ["my", "the", "is", "where", "lost", "new", "help", "with", "to", "went", "saw", "in"]
PEOPLE = ["ada", "grace", "alan", "linus"]
PLACES = ["paris", "oslo", "lima", "cairo"]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def wordpiece_tokenizer():
    """Any other word falls into its letters."""
    words = [*(word for topic in TOPICS.values() for word in topic), *FILLERS, *PEOPLE, *PLACES]
    letters = string.ascii_lowercase + string.digits
    names = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters, *words]
    vocab = {name: index for index, name in enumerate([*names, *(f"##{letter}" for letter in letters)])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "cls", "sep", "mask")}
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=inputs, model_max_length=64, **roles
    )


def publish_tiny_encoder(folder, auto=transformers.AutoModel, family="bert", noise=0.05, **changes):
    tokenizer = wordpiece_tokenizer()
    torch.manual_seed(0)
    sizes = _SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "pad_token_id": 1}
    if family != "bert":  # most others keep two positions for padding
        sizes["max_position_embeddings"] += 2
    model = auto.from_config(transformers.AutoConfig.for_model(family, **sizes | changes))
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.get_input_embeddings().weight.data *= 10  # so that words outweigh positions, and little training will do
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def publish_embedder(folder, family="bert", *, pooling="mean", normalizes=True, include_prompt=True, **options):
    """`options` are those of `SentenceTransformer`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    publish_tiny_encoder(folder / "plain", family=family)
    parts = [modules.Transformer(str(folder / "plain"), max_seq_length=48)]
    parts.append(modules.Pooling(32, pooling, include_prompt=include_prompt))
    parts += [modules.Normalize()] if normalizes else []
    model = SentenceTransformer(modules=parts, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model.eval()


def sentence(topic, chance):
    words = chance.sample(TOPICS[topic], 2) + chance.sample(FILLERS, chance.randint(1, 5))
    chance.shuffle(words)
    return " ".join(words)


def labelled_texts(count, seed=0):
    chance = random.Random(seed)
    topics = (list(TOPICS)[number % len(TOPICS)] for number in range(count))
    return [{"text": sentence(topic, chance), "label": topic} for topic in topics]


def queries_with_passages(count, seed=0):
    """A passage shares no word with its queries, so only training can find it."""
    passages = {
        topic: f"{person} went to {place}." for topic, person, place in zip(TOPICS, PEOPLE, PLACES, strict=True)
    }
    return [{"query": row["text"], "passage": passages[row["label"]]} for row in labelled_texts(count, seed)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
