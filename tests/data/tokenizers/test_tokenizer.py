import json

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from support import prose

from shoestring import InputError
from shoestring.data.readers.reading import pieces
from shoestring.data.scan import TextChunk
from shoestring.data.tokenizers.saved import given_tokenizer
from shoestring.data.tokenizers.tokenizer import bytes_tokenizer, train_bpe

THAI = "ที่นี่ "


def as_pieces(text):
    return [TextChunk(part, False, index == 0, False) for index, part in enumerate(pieces([text]))]


@pytest.fixture(scope="module")
def bpe():
    text = prose(50_000) + THAI * 500
    return train_bpe(as_pieces(text), len(text), vocab=600)


@given(st.text())
@example("<|endoftext|> 007\r\n\n\t 🙂 é")
def test_any_text_comes_back_and_never_becomes_a_control_token(bpe, text):
    ids = bpe.encode(text)
    assert bpe.decode(ids) == text
    assert bpe.end_id not in ids
    assert bpe.byte_counts[ids].sum() == len(text.encode())
    assert bytes_tokenizer().encode(text) == list(text.encode())


def test_combining_marks_stay_with_their_letters(bpe):
    assert len(bpe.encode(" " + THAI.strip())) == 1


def test_held_out_text_does_not_shape_the_tokenizer():
    seen, unseen = TextChunk("alpha beta " * 50, False, True, True), TextChunk("zzz " * 500, True, True, True)
    assert train_bpe([seen, unseen], 2550, vocab=300).json == train_bpe([seen], 550, vocab=300).json


def sentencepiece_like(folder, text):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(special_tokens=["<stop>"], show_progress=False))
    backend.save(str(folder / "tokenizer.json"))


def test_a_text_in_pieces_gives_the_tokens_of_the_whole(bpe, tmp_path):
    text = prose(100_000, seed=3)
    sentencepiece_like(tmp_path, text)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    for tokenizer in (bpe, given_tokenizer(str(tmp_path))):
        parts = tokenizer.encode_pieces(as_pieces(text))
        assert len(parts) > 5
        assert [token for part in parts for token in part] == tokenizer.encode(text)


def test_unusable_tokenizers_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        given_tokenizer("bpee")
    with pytest.raises(InputError, match="is not a tokenizer"):
        given_tokenizer(str(tmp_path))
    sentencepiece_like(tmp_path, "some text")
    with pytest.raises(InputError, match="no token that ends a text"):
        given_tokenizer(str(tmp_path))
