import gc
import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same_bits, random_batch, started_engine, stored
from support.published import VARIANTS, asking, opened, our_logits, publish, their_logits, transformers_reply

import shoestring
from shoestring import InputError
from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.kernels.buffers import POOL
from shoestring.models.build import build_model
from shoestring.models.saved import describe
from shoestring.planning.cost_model import Choice
from shoestring.planning.plan import Job
from shoestring.settings.run_config import Lora, OptimizerConfig

IDS = np.random.default_rng(0).integers(340, size=100).tolist()
FAMILIES = ["llama with biases", "qwen2", "qwen3", "gpt2"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_greedy_text_equal_transformers(tmp_path, variant):
    theirs, ours = publish(tmp_path, variant), shoestring.load(tmp_path)
    torch.testing.assert_close(our_logits(ours, IDS), their_logits(theirs, IDS), rtol=0, atol=2e-4)
    prompt = ours._tokenizer.encode("The cat")
    with torch.no_grad():
        unused = list(range(ours._tokenizer.size, 352))
        ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, suppress_tokens=unused)
    expected = ours._tokenizer.decode(ids[0].tolist()).removesuffix(ours._tokenizer.end)
    assert "The cat" + ours.generate("The cat", max_tokens=8, temperature=0) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_weights_are_read_exactly(small_tiles, tmp_path, dtype):
    theirs = publish(tmp_path, "qwen2", dtype=dtype, max_shard_size="30KB")
    store = (ours := shoestring.load(tmp_path))._runner.store
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_bits(stored(store, store.specs.values()), theirs.state_dict())
    ours.close()


def batch_with_prompts():
    samples = [Sample.of(np.array(IDS[start:stop])) for start, stop in ((0, 41), (41, 46), (46, 70))]
    for sample in samples:
        sample.targets_S[:3] = IGNORED
    return Batch(samples)


def engine_with(folder, weights, lora, scratch=None, **plan):
    job = Job(build_model(replace(describe(folder, "")[0], lora=lora)), OptimizerConfig("adamw"), batch=3, seq=40)
    engine = started_engine(job, scratch, micro_batch=1, **plan)
    for weight in job.model.weights:
        engine.store.put(weight.spec.name, weights[weight.spec.name].detach().clone())
    return engine


@pytest.mark.parametrize("lora", [None, Lora(4, 6.0, ())], ids=["full", "lora"])
@pytest.mark.parametrize("variant", FAMILIES)
def test_gradients_equal_those_of_transformers_and_peft_in_any_plan(kernel, small_tiles, tmp_path, variant, lora):
    theirs, batch = publish(tmp_path, variant), batch_with_prompts()
    if lora:
        options = {"target_modules": "all-linear", "init_lora_weights": False, "fan_in_fan_out": variant == "gpt2"}
        theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval().base_model.model
    named = {name.replace(".base_layer", "").replace(".default", ""): p for name, p in theirs.named_parameters()}
    logits = torch.cat([theirs(torch.from_numpy(sample.ids_S)[None]).logits[0, 3:] for sample in batch])
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch.targets))
    loss.backward()

    engine = engine_with(tmp_path, named, lora)
    assert engine.gradients(batch).loss == pytest.approx(loss.item(), rel=1e-5)
    found = stored(engine.store, [spec for name, spec in engine.store.specs.items() if name.endswith("@gradient")])
    expected = {f"{name}@gradient": p.grad for name, p in named.items() if p.requires_grad}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)

    streamed = engine_with(tmp_path, named, lora, tmp_path / "scratch", choice=Choice(5, 0, 0), resident=0)
    streamed.gradients(batch)
    assert_same_bits(stored(streamed.store, [weight.gradient for weight in streamed.model.trained]), found)


@pytest.mark.parametrize("change", [{}, {"lora": Lora(16, 16.0, ())}, {"ternary": True}], ids=str)
@pytest.mark.parametrize("variant", ["qwen3", "gpt2"])
def test_the_plan_covers_the_memory_that_a_step_takes(fastest_kernel, tmp_path, variant, change):
    publish(tmp_path, variant)
    config = describe(tmp_path, "")[0]
    wider = replace(config.shape, width=256, ff=512, head_dim=config.shape.head_dim and 64)
    if variant == "gpt2" and "ternary" in change:
        with pytest.raises(InputError, match="ternary GPT-2"):
            build_model(replace(config, **change))
        return
    job = Job(
        build_model(replace(config, shape=wider, **change), "int", ramp=5), OptimizerConfig("adamw"), batch=2, seq=256
    )
    gc.collect()
    POOL.set_limit(0)
    before = POOL.most_in_use = POOL.mapped
    engine = started_engine(job, tmp_path / "scratch", choice=Choice(5, 2**40, 0), resident=0)
    for count in (1, 2):
        engine.step(random_batch(job, count), count=count, lr=1e-3, decay=0, clip=1)
    assert POOL.most_in_use - before <= sum(engine.plan.pooled.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "makes no sense"),
        ({"model_type": "llama9"}, "model_type = 'llama9'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method = 'gptq'"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"num_hidden_layers": 3}, "should hold model.layers.2"),
        ({"hidden_size": "wide"}, "makes no sense"),
        ({"vocab_size": 100}, "its model only 100"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, change, message):
    publish(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        shoestring.load(tmp_path)


@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"sliding_window": 5, "use_sliding_window": True, "layer_types": None, "max_window_layers": 1}),
        ("llama", {"hidden_act": "relu2"}),
    ],
)
def test_a_window_or_another_activation_gives_transformers_logits_and_reply(tmp_path, variant, change):
    publish(tmp_path, variant)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with shoestring.load(tmp_path) as loaded:
        found = loaded._runner.logits(Batch([Sample(np.array(IDS), np.array(IDS))]))
        torch.testing.assert_close(found, their_logits(opened(tmp_path), IDS), rtol=0, atol=2e-4)
        assert loaded.chat(asking("Who?"), temperature=0, max_tokens=47) == transformers_reply(tmp_path, "Who?")[0]


def test_pickled_weights_are_never_read(tmp_path):
    publish(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled"):
        shoestring.load(tmp_path)


def test_gpt2_is_read_under_the_names_it_was_published_with(tmp_path):
    theirs, path = publish(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    expected = their_logits(theirs, IDS)
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}, path)
    torch.testing.assert_close(our_logits(shoestring.load(tmp_path), IDS), expected, rtol=0, atol=2e-4)
