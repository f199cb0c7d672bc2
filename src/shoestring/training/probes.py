"""Greedy samples of the model in training. They only read its weights."""

from collections.abc import Iterator, Sequence

from shoestring.data.chat.template import Chat
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.engine.step import Engine
from shoestring.inference.generator import Generator, Request
from shoestring.inference.sampling import Sampling, as_text
from shoestring.models.config import ModelConfig

_GREEDY = Sampling(max_tokens=40, temperature=0)


def probe(
    engine: Engine, config: ModelConfig, tokenizer: Tokenizer, prompts: Sequence[str], *, chats: bool
) -> Iterator[str]:
    """For a run on conversations, a prompt is a user's turn."""
    for prompt in prompts:
        engine.flush()
        ids = tokenizer.start + tokenizer.encode(prompt)
        if chats:
            ids = Chat(tokenizer).prompt([{"role": "user", "content": prompt}])
        seq = min(config.max_seq_len, len(ids) + _GREEDY.max_tokens)
        tokens = Generator(engine, tokenizer, seq, streaming=True).stream(
            Request(ids[-seq:], _GREEDY, tokenizer.stop_ids)
        )
        yield "".join(as_text(tokenizer, ids, tokens))
