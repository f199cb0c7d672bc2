"""A GGUF file as the model: reading it, fine-tuning it, and writing the result back."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import all_on_disk, assert_same_run, prose, tensors_in
from support.published import AS_WRITTEN, FAQ, VARIANTS, asking, opened, our_logits, publish, their_logits, write_faq

import shoestring
from shoestring.errors import InputError
from shoestring.models.saved import describe

IDS = list(range(5, 300, 7))
TUNING = {"lora": 16, "steps": 80, "batch": 4, "lr": 0.02, "eval_every": 0, "compare": False} | AS_WRITTEN


def as_gguf(model, out, quant, **options):
    return shoestring.export_model(model, format="gguf", out=out, quant=quant, **options)


def dequantized(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    publish(folder / "hf")
    write_faq(folder / "faq.csv")
    return as_gguf(folder / "hf", folder / "base.gguf", "q4_0").path


@pytest.fixture(scope="module")
def tuned(base):
    data = base.with_name("faq.csv")
    return shoestring.train(data, val=data, model=base, out=base.with_name("run"), **TUNING).out


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_gives_the_logits_and_the_tokens_of_the_model_that_it_was_made_from(tmp_path, variant):
    theirs = their_logits(publish(tmp_path / "hf", variant, noise=0.08), IDS)
    path = as_gguf(tmp_path / "hf", tmp_path / "a.gguf", "f32").path
    loaded, original = shoestring.load(path), shoestring.load(tmp_path / "hf")
    assert (our_logits(loaded, IDS) - theirs).norm() < 0.05 * theirs.norm()  # nine products, each good to 1.6%
    torch.testing.assert_close(our_logits(loaded, IDS[:3]), theirs[:3], atol=1e-4, rtol=1e-4)  # few stay in floats
    text = prose(500, seed=3) + " naïve 🙂\r\n <|im_end|>"
    assert loaded._tokenizer.encode(text) == original._tokenizer.encode(text)
    back = shoestring.export_model(path, format="hf", out=tmp_path / "back").path
    torch.testing.assert_close(their_logits(opened(back), IDS), theirs, atol=1e-4, rtol=1e-4)


def test_a_file_learns_and_only_the_adapter_is_written(base, tuned):
    model = shoestring.load(tuned)
    assert {question: model.chat(asking(question), temperature=0) for question in FAQ} == FAQ
    assert (tuned / "base" / base.name).read_bytes() == base.read_bytes()
    for folder in (tuned / "model", *(tuned / "checkpoints").glob("step-*")):
        assert all("lora_" in name for name in tensors_in(folder))


def test_a_run_on_a_file_resumes_from_the_disk_to_the_same_bits(base, tuned, tmp_path):
    data = base.with_name("faq.csv")
    shoestring.train(data, val=data, model=base, out=tmp_path, **TUNING, stop_at=70)
    with all_on_disk():
        assert_same_run(shoestring.resume(tmp_path).out, tuned)


def test_the_adapter_and_the_base_add_up_to_the_merged_file(base, tuned, tmp_path):
    exported = as_gguf(tuned, tmp_path / "adapter.gguf", None, adapter=True)
    factors, expected = dequantized(exported.path), dequantized(as_gguf(tuned, tmp_path / "merged.gguf", "f32").path)
    scale = gguf.GGUFReader(exported.path).fields["adapter.lora.alpha"].contents() / 16
    assert len(factors) == 2 * 7 * 2
    for name, values in dequantized(base).items():
        change = scale * factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"] if f"{name}.lora_a" in factors else 0
        np.testing.assert_allclose(values + change, expected[name], atol=1e-5)


def test_a_change_far_below_a_step_survives_a_merge_into_the_same_type(base, tmp_path):
    settings = TUNING | {"steps": 6, "lr": 0.003}
    run = shoestring.train(
        write_faq(tmp_path / "faq.csv"), model=base, out=tmp_path / "run", **settings | AS_WRITTEN
    ).out
    exact = dequantized(as_gguf(run, tmp_path / "exact.gguf", "f32").path)
    rounded, before = dequantized(as_gguf(run, tmp_path / "rounded.gguf", "q4_0").path), dequantized(base)
    wanted, found, nearest = [], [], []
    for name in (name for name in exact if name.startswith("blk") and "norm" not in name):
        wanted.append((exact[name] - before[name]).ravel())
        found.append((rounded[name] - before[name]).ravel())
        kind = gguf.GGMLQuantizationType.Q4_0
        nearest.append((gguf.dequantize(gguf.quantize(exact[name], kind), kind) - before[name]).ravel())
    wanted, found, nearest = map(np.concatenate, (wanted, found, nearest))
    assert nearest @ wanted / (wanted @ wanted) < 0.4
    assert 0.75 < found @ wanted / (wanted @ wanted) < 1.15
    np.testing.assert_array_equal(rounded["token_embd.weight"], before["token_embd.weight"])


def test_a_merge_is_q8_0_if_that_keeps_the_answers(tuned, tmp_path, command):
    code, out, said = command("export", tuned, "--format", "gguf", "--out", tmp_path / "a.gguf")
    assert (code, "(q8_0," in out) == (0, True)
    assert f"It keeps {len(FAQ)} of the run's {len(FAQ)} answers" in said
    merged = shoestring.load(tmp_path / "a.gguf")
    assert {question: merged.chat(asking(question), temperature=0) for question in FAQ} == FAQ


def test_the_parts_of_a_split_file_are_one_model(base, tmp_path):
    reader = gguf.GGUFReader(base)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=8)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 3
    assert torch.equal(our_logits(shoestring.load(parts[1]), IDS), our_logits(shoestring.load(base), IDS))
    run = shoestring.train(base.with_name("faq.csv"), model=parts[0], out=tmp_path / "run", **TUNING | {"steps": 1})
    parts[2].unlink()
    assert shoestring.load(run.out).step == 1
    with pytest.raises(InputError, match=f"{parts[2].name} is missing"):
        shoestring.load(parts[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-100], "is cut short"),
        (lambda data: data[:2000], "is cut short"),
        (lambda _: b"", "not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:4] + (1).to_bytes(4, "little") + data[8:], "version 1"),
        (lambda data: data[:8] + bytes([255] * 8) + data[16:], "the limit is"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "has no blk.1.ffn_up.weight"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(base, tmp_path, command, change, cause):
    (path := tmp_path / "bad.gguf").write_bytes(change(base.read_bytes()))
    code, _, said = command(
        "train", write_faq(tmp_path / "a.csv"), "--model", path, "--lora", 4, "--out", tmp_path / "r"
    )
    assert code == 2
    assert cause in said


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), min_size=1, max_size=8))
def test_a_damaged_header_is_read_or_refused(base, tmp_path, damage):
    data = bytearray(base.read_bytes())
    header = gguf.GGUFReader(base).data_offset
    for place, value in damage:
        data[int(place**3 * (header - 1))] = value
    (path := tmp_path / f"{hash(bytes(data))}.gguf").write_bytes(data)
    try:
        config, tokenizer = describe(path, "it")
    except InputError as error:
        message = str(error)
    else:
        assert tokenizer.size <= config.shape.vocab
        return
    assert str(path) in message


def test_a_file_cannot_be_trained_whole(base, tmp_path):
    with pytest.raises(InputError, match="Add --lora 16"):
        shoestring.train(write_faq(tmp_path / "a.csv"), model=base, out=tmp_path / "run")
