"""Whole AdamW steps on a CUDA GPU, beside transformers and PEFT, from the same random weights of SmolLM2's shapes.

The peer has fused AdamW, SDPA and autocast, and under LoRA a base in 16 bits. Compiled, each of its blocks is one
graph, and so are its head and loss. Times are medians of steady steps. Memory is torch's peak in tensors.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers
from torch.nn import functional

from shoestring.data.sampling.batches import Batch, Sample
from shoestring.engine.step import Engine
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.hf_config import to_hf_config
from shoestring.planning import devices
from shoestring.planning.plan import Job
from shoestring.planning.planner import fastest_within
from shoestring.settings.presets import Shape
from shoestring.settings.run_config import Lora, OptimizerConfig
from shoestring.store.store import Store

SHAPES = {
    "360M": Shape(960, 32, 15, 5, 2560, 49152, tied=True),
    "1.7B": Shape(2048, 24, 32, 32, 8192, 49152, tied=True),
}
CUDA = torch.device("cuda", 0)
HALF = "bf16" if torch.cuda.is_available() and devices.has_bf16(CUDA) else "fp16"
LORA = Lora(16, 32, ())
LR = 1e-4
WARM_STEPS = 2

Step = Callable[[int], float]  # takes the step's number, and returns its loss


class Measured(NamedTuple):
    step_s: float
    peak_bytes: int
    first_loss: float


def random_model(config: ModelConfig) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    with CUDA:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**to_hf_config(config.standard), use_cache=False))


def peer_step(config: ModelConfig, ids: np.ndarray, *, compiled: bool) -> Step:
    dtype = ARITHMETICS[HALF].dtype
    model = random_model(config).train()
    if config.lora:
        adapters = peft.LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules="all-linear")
        # Adapters in bfloat16 are the fastest. In float16 the loss scaler needs them in float32.
        peft.get_peft_model(model.to(dtype), adapters, autocast_adapter_dtype=HALF == "fp16")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(enabled=HALF == "fp16")

    def head_loss(hidden_states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model.lm_head(hidden_states).flatten(0, 1).float(), targets.flatten())

    if compiled:
        head_loss = torch.compile(head_loss, dynamic=False)
        for layer in model.model.layers:
            layer.compile(dynamic=False)

    def step(count: int) -> float:
        batch = torch.from_numpy(ids[count - 1]).to(CUDA)
        with torch.autocast("cuda", dtype):
            loss = head_loss(model.model(batch[:, :-1]).last_hidden_state, batch[:, 1:])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return step


def our_step(config: ModelConfig, ids: np.ndarray, precision: str) -> Step:
    job = Job(build_model(config, precision), OptimizerConfig("adamw"), ids.shape[1], config.context)
    plan = fastest_within(job, devices.free_device_bytes(None), None)._replace(host_bytes=10**10).plan(0)
    engine = Engine(job, Store(), plan)
    for name, parameter in random_model(config).named_parameters():
        engine.store.put(name, parameter.detach())
    engine.initialise(seed=0)
    return lambda count: engine.step(Batch(map(Sample.of, ids[count - 1])), count=count, lr=LR, decay=0, clip=1).loss


def measure(step: Step, steps: int) -> Measured:
    losses = [step(count) for count in range(1, WARM_STEPS + 1)]
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for count in range(WARM_STEPS + 1, WARM_STEPS + steps + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step(count)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return Measured(statistics.median(seconds), torch.cuda.max_memory_allocated(), losses[0])


def measure_trainer(trainer: str, config: ModelConfig, ids: np.ndarray) -> Measured:
    name, _, compiled = trainer.partition("+")
    gc.collect()
    torch.cuda.empty_cache()
    if name == "peer":
        return measure(peer_step(config, ids, compiled=bool(compiled)), len(ids) - WARM_STEPS)
    with devices.computing_on(CUDA, None, compiles=bool(compiled)):
        return measure(our_step(config, ids, name), len(ids) - WARM_STEPS)


def main() -> None:
    trainers = ["peer", "peer+compile", HALF, f"{HALF}+compile"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--kinds", nargs="+", choices=("scratch", "lora"), default=["scratch", "lora"])
    parser.add_argument(
        "--trainers", nargs="+", default=trainers, help="peer or a --precision, each also with +compile"
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=1024)
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a small card")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if devices.found() != "cuda":
        raise SystemExit("torch finds no CUDA GPU.")
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, peft))
    print(f"{torch.cuda.get_device_name()}, {versions}; {options.batch} x {options.seq} tokens a step")
    print("| Shape | Kind | Trainer | Step (ms) | Against the fastest peer | Peak (GB) | First loss |")
    print("|---|---|---|---|---|---|---|")
    for name in options.shapes:
        shape = replace(SHAPES[name], layers=options.layers or SHAPES[name].layers)
        ids = np.random.default_rng(0).integers(
            shape.vocab, size=(WARM_STEPS + options.steps, options.batch, options.seq + 1)
        )
        for kind in options.kinds:
            config = ModelConfig(shape, options.seq, lora=LORA if kind == "lora" else None)
            found = {trainer: measure_trainer(trainer, config, ids) for trainer in options.trainers}
            peer_s = min((each.step_s for trainer, each in found.items() if "peer" in trainer), default=float("nan"))
            for trainer, (step_s, peak_bytes, loss) in found.items():
                figures = f"{1000 * step_s:.0f} | {peer_s / step_s:.2f} | {peak_bytes / 1e9:.1f} | {loss:.4f}"
                print(f"| {name} | {kind} | {trainer} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
