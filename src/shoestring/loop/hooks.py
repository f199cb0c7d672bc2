"""The gradient compressors, as a communication hook for `DistributedDataParallel`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from shoestring.distributed.compression import compressor_for
from shoestring.randomness import derive_seed
from shoestring.settings.run_config import compression_config_of
from shoestring.settings.schema import Settings


class GradientCompression:
    """Registers itself with the model. Its state differs from process to process, so each saves its own."""

    def __init__(
        self,
        model: DistributedDataParallel,
        kind: str,
        *,
        share: float | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        compression_config = compression_config_of(
            Settings.parse({"compression": kind, "compression_share": share, "compression_rank": rank})
        )
        assert compression_config is not None
        self._compressor = compressor_for(compression_config)
        self._group = model.process_group
        self._seed = seed
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.module.named_parameters()}
        self._state: dict[str, list[Tensor]] = {}
        self._step = 0
        model.register_comm_hook(self, GradientCompression._hook)

    def _sum_matrix(self, name: str, gradient: Tensor) -> None:
        x = gradient.reshape(len(gradient), -1).float()
        slots = self._compressor.slots(*x.shape).values()
        state = [
            each.to(x.device, copy=True) for each in self._state.get(name) or (x.new_zeros(len(x), n) for n in slots)
        ]
        for work in self._compressor.sum(x, state, derive_seed(self._seed, self._step, name), self._group):
            work.wait()
        if x.isfinite().all():  # or one overflow, which a GradScaler expects, would spoil every later step
            self._state[name] = state
        gradient.copy_(x.view(gradient.shape))

    def _hook(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if gradient.ndim > 1:
                self._sum_matrix(self._names[parameter], gradient)
            else:
                dist.all_reduce(gradient, group=self._group)
        self._step += bucket.is_last()
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer().div_(self._group.size()))
        return done

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "state": dict(self._state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._step = state_dict["step"]
        self._state = dict(state_dict["state"])
