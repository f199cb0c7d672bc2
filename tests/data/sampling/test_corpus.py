import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prose, scan, snapshot

from shoestring import InputError
from shoestring.data.readers import reading as readers
from shoestring.data.sampling import corpus, token_files
from shoestring.data.sampling.batches import evaluation_batches, permuted, sample_at
from shoestring.data.sampling.token_files import TextPreprocessor
from shoestring.data.scan import Part
from shoestring.data.tokenizers.tokenizer import bytes_tokenizer

BYTES = bytes_tokenizer()


@pytest.fixture
def letters(tmp_path, monkeypatch):
    """Four files of one letter each, in small blocks and eight shards."""
    monkeypatch.setattr(corpus, "BLOCK", 1000)
    monkeypatch.setattr(corpus, "SHARD", 20_000)
    monkeypatch.setattr(readers, "PIECE", 250)
    monkeypatch.setattr(token_files, "_GROUP", 2000)
    (tmp_path / "data").mkdir()
    for letter in "abcd":
        (tmp_path / "data" / letter).write_text(f"{letter * 4} " * 8000)
    return tmp_path / "data"


def open_corpus(data, cache, progress=lambda *_: None):
    texts = corpus.Texts(scan(data), None)
    return corpus.Corpus(cache, texts.fingerprint, Part(), TextPreprocessor(BYTES, 100), lambda: texts, progress)


def samples(shards, positions, seed=0):
    """Their ids and their targets, each as [samples, tokens]."""
    return np.array([sample_at(shards, position, seed)[:2] for position in positions]).swapaxes(0, 1)


def ids_of(files):
    return np.concatenate([file.read(0, file.tokens) for file in files]).tolist()


def test_only_what_is_needed_is_tokenized_and_it_samples_every_file(letters, tmp_path):
    part, whole = open_corpus(letters, tmp_path / "a"), open_corpus(letters, tmp_path / "b")
    assert len(list(part.folder.glob("train-*"))) == 1
    assert set(b"abcd") <= set(ids_of(part.shards))
    part.prepare(500)
    whole.prepare(math.inf)
    assert (len(part.shards), len(whole.shards)) == (3, 8)
    first, second = (samples(found.shards, range(500))[0] for found in (part, whole))
    assert np.array_equal(first, second)
    counts = Counter(ids_of([*whole.shards, whole.validation]))
    assert [counts[letter] for letter in b"abcd "] == [32_000] * 5


def test_tokenizing_goes_on_where_it_was_cut_off(letters, tmp_path, monkeypatch):
    def die(task, done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    monkeypatch.setattr(token_files, "_JOURNAL_EVERY", 0)
    expected, encoded, encode = open_corpus(letters, tmp_path / "a"), [], BYTES.encode_pieces
    with pytest.raises(KeyboardInterrupt):
        open_corpus(letters, tmp_path / "b", die)
    with next((tmp_path / "b").glob("*/train-*")).open("ab") as file:
        file.write(b"torn")
    monkeypatch.setattr(BYTES, "encode_pieces", lambda pieces: encoded.extend(pieces) or encode(pieces))
    found = open_corpus(letters, tmp_path / "b")
    assert ids_of([*found.shards, found.validation]) == ids_of([*expected.shards, expected.validation])
    assert 0 < sum(len(piece.text) for piece in encoded) < 0.6 * (found.shards[0].tokens + found.validation.tokens)


def test_the_cache_is_reused_and_repaired(letters, tmp_path):
    first = open_corpus(letters, tmp_path / "cache")
    before = snapshot(first.folder)
    fingerprint, preprocessor = scan(letters).fingerprint, TextPreprocessor(BYTES, 100)
    corpus.Corpus(
        tmp_path / "cache", fingerprint, Part(), preprocessor, lambda: pytest.fail("read again"), lambda *_: None
    )
    first.shards[0].path.write_bytes(before[first.shards[0].path][::-1])
    assert snapshot(open_corpus(letters, tmp_path / "cache").folder) == before


@given(st.integers(1, 700), st.integers(0, 2**63 - 1))
def test_the_order_is_a_permutation(size, key):
    assert sorted(permuted(index, size, key) for index in range(size)) == list(range(size))


def counting_file(path, start, stop):
    np.arange(start, stop, dtype="<u2").tofile(path)
    return TextPreprocessor(BYTES, 10).open(path)


def test_each_epoch_predicts_every_token_once_in_a_new_order(tmp_path):
    shards = [counting_file(tmp_path / "a", 0, 400), counting_file(tmp_path / "b", 400, 1000)]
    epochs = [samples(shards, range(start, start + 100), seed) for seed, start in ((0, 0), (0, 100), (1, 0))]
    for ids, targets in epochs:
        assert sorted(targets.flatten()) == list(range(1000))
        assert np.array_equal(ids[:, 1:], targets[:, :-1])
    assert len({ids.tobytes() for ids, _ in epochs}) == 3


def test_evaluation_covers_every_token_or_spreads_its_limit(tmp_path):
    file = counting_file(tmp_path / "a", 0, 1003)

    def targets(limit):
        return [target for batch in evaluation_batches([file], 7, limit) for target in batch.targets]

    assert targets(None) == list(range(1003))
    assert [target // 250 for target in targets(40)] == sorted(10 * [0, 1, 2, 3])


def test_data_that_changes_while_it_is_read_is_noticed(tmp_path):
    (tmp_path / "a.txt").write_text(prose(500))
    found = scan(tmp_path / "a.txt")
    (tmp_path / "a.txt").write_text(prose(600))
    with pytest.raises(InputError, match="changed while it was being read"):
        list(found.pieces())
