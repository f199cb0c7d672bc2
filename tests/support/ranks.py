"""What each of two processes runs for tests/loop/test_distributed.py. They must be able to import it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shoestring import loop, optim
from shoestring.distributed.compression import compressor_for
from shoestring.nn import Checkpoint8bit, LowRankLinear
from shoestring.settings.run_config import CompressionConfig

KINDS = {
    "bf16": 0.01,
    "int8": 0.02,
    "2-bit": 0.4,
    "sign": 0.7,
    "top-k": 0.8,
    "random-k": 2.0,
    "powersgd": 0.95,
}  # error in one step


def joined(name):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    globals()[name](dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()


def assert_same_everywhere(x):
    dist.all_gather(copies := [torch.empty_like(x), torch.empty_like(x)], x.contiguous())
    assert torch.equal(*copies)


def compressors(rank):
    parts = torch.randn(2, 37, 50, generator=torch.Generator().manual_seed(0))
    for kind, allowed in KINDS.items():
        compressor, sums, sent = compressor_for(CompressionConfig(kind, 0.25, 4)), [], []
        state = [torch.zeros(37, columns) for columns in compressor.slots(37, 50).values()]
        with pytest.MonkeyPatch.context() as patch:
            for name, at in (("all_reduce", 0), ("all_gather", 1)):
                real = getattr(dist, name)
                patch.setattr(dist, name, lambda *a, f=real, i=at, s=sent, **k: s.append(a[i].nbytes) or f(*a, **k))
            for seed in range(200):
                sums.append(parts[rank].clone())
                for work in compressor.sum(sums[-1], state, seed):
                    work.wait()
        assert sum(sent) == 200 * compressor.sent_bytes(37, 50) <= 200 * parts[0].nbytes / 2, kind
        assert_same_everywhere(sums[-1])
        errors = [(x - parts.sum(0)).norm() / parts.sum(0).norm() for x in (sums[0], torch.stack(sums).mean(0))]
        assert 0 < errors[0] < allowed, kind
        assert errors[1] < min(allowed, 0.15), kind  # what was held back arrives in the end
        if compressor.feeds_back:
            dist.all_reduce(state[0])
            torch.testing.assert_close(sum(sums) + state[0], 200 * parts.sum(0), rtol=0, atol=0.01)
        parts[0, 3, 3], kept = torch.nan, float(parts[0, 3, 3])
        for work in compressor.sum(spoiled := parts[rank].clone(), state, 0):
            work.wait()
        parts[0, 3, 3] = kept
        assert not spoiled.isfinite().all(), kind


def network(*, low_rank=False):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), Checkpoint8bit(nn.Linear(64, 64)), nn.Linear(64, 16))
    return layers.append(LowRankLinear(16, 16, 8, sparse=0.2)) if low_rank else layers


def fit(model, optimizer, steps, rows=slice(None)):
    for step in steps:
        x = torch.randn(32, 16, generator=torch.Generator().manual_seed(step))[rows]
        optimizer.zero_grad()
        (loss := (model(x) - x.flip(1)).square().mean()).backward()
        optimizer.step()
    return loss.item()


def hooks(rank):
    for kind in KINDS:
        model, again = (DistributedDataParallel(network()) for _ in range(2))
        hook, later = (loop.GradientCompression(each, kind) for each in (model, again))
        optimizers = [torch.optim.SGD(each.parameters(), 0.1 if kind == "random-k" else 0.3) for each in (model, again)]
        first = fit(model, optimizers[0], range(3), slice(rank, None, 2))
        again.load_state_dict(model.state_dict())
        later.load_state_dict(copy.deepcopy(hook.state_dict()))
        last = [fit(*pair, range(3, 40), slice(rank, None, 2)) for pair in zip((model, again), optimizers, strict=True)]
        assert last[0] == last[1] < 0.6 * first, kind
        assert_same_everywhere(model.module[0].weight.detach())


def optimizers(rank):
    from torch.distributed.fsdp import fully_shard

    for name in optim.__all__:
        make, rows = getattr(optim, name), slice(rank, None, 2)
        alone, shared, sharded = (network(low_rank=True) for _ in range(3))
        shared = DistributedDataParallel(shared)
        fully_shard(sharded, mesh=dist.init_device_mesh("cpu", (2,)))
        fit(alone, make(alone.parameters()), range(2))
        fit(shared, make(shared.parameters()), range(2), rows)
        assert_same_everywhere(shared.module[0].weight.detach())
        torch.testing.assert_close(shared.module[0].weight, alone[0].weight, rtol=0, atol=1e-4)
        if name in ("AdamW", "AdamMini"):
            fit(sharded, make(sharded.parameters()), range(2), rows)
            torch.testing.assert_close(sharded[0].weight.full_tensor(), alone[0].weight, rtol=0, atol=1e-4)
        else:
            with pytest.raises(TypeError, match="whole matrices"):
                fit(sharded, make(sharded.parameters()), range(1), rows)
