"""The processes that a launcher such as torchrun has started, and torch.distributed between them."""

import contextlib
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoestring.errors import ShoestringError
from shoestring.randomness import derive_seed

# Rank, size, and the same on this machine: of torchrun, Open MPI and Intel MPI. accelerate uses one of them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_MEETING = timedelta(minutes=15)
_SILENCE = timedelta(seconds=60)
_FOR_EVER = timedelta(days=20)
_BEAT_S = 1.0
_GRACE_S = 20.0
log = logging.getLogger(__name__)


class ProcessGroupError(ShoestringError):
    """Another process is gone. The last checkpoint is intact."""

    exit_code = 75

    def __init__(self) -> None:
        super().__init__(
            "another process of this run has ended, or cannot be reached.\n"
            "Start them all again, or let torchrun do so with --max-restarts. The run goes on from its last checkpoint."
        )


def launched() -> tuple[int, int, int, int] | None:
    """None for a process on its own, or in a program that has a process group of its own."""
    for names in (
        _LAUNCHERS if "MASTER_ADDR" in os.environ and dist.is_available() and not dist.is_initialized() else ()
    ):
        rank, size, local, neighbours = (int(os.environ.get(n, d)) for n, d in zip(names, "0101", strict=True))
        if size > 1:
            return rank, size, local, neighbours
    return None


def _introduce(store: dist.Store, rank: int, size: int, claim: int) -> tuple[dist.Store, int]:
    """Return a part of the store that no earlier attempt has used, and this process's rank.

    torchrun keeps its store over restarts, so what is in it counts only once everyone has read the same.
    """
    store.set(f"shoestring/{rank}", json.dumps([-claim, rank, uuid.uuid4().hex]))
    deadline = time.monotonic() + _MEETING.total_seconds()
    while time.monotonic() < deadline:
        cards = sorted(json.loads(store.get(f"shoestring/{other}")) for other in range(size))
        fresh = dist.PrefixStore(f"shoestring/{derive_seed(cards)}", store)
        fresh.set(f"seen/{rank}", "")
        if fresh.check([f"seen/{other}" for other in range(size)]):
            return fresh, [card[1] for card in cards].index(rank)
        time.sleep(0.05)
    raise ProcessGroupError


class ProcessGroup:
    """Place 0 leads. `signal` is the one that any process has received; `report` gives this one's."""

    def __init__(self, local: int, neighbours: int, report: Callable[[], int | None]) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.local = local
        self.neighbours = neighbours
        self.signal = 0
        self.is_whole = True
        self._report = report
        self._ended = threading.Event()
        self._beats = dist.new_group(backend="gloo", timeout=_SILENCE)
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        self.rate = self._measure_rate()

    def _beat(self) -> None:
        """A machine that is switched off closes no connection, and a step may take hours; only silence tells."""
        try:
            while True:
                news = torch.tensor([self._report() or 0, not self._ended.wait(_BEAT_S)])
                dist.all_reduce(news, dist.ReduceOp.MAX, self._beats)
                self.signal, is_anyone_working = news.tolist()
                if not is_anyone_working:
                    return
        except RuntimeError:
            self.is_whole = False
            if not self._ended.wait(_GRACE_S):  # the main thread waits in a collective, where nothing can wake it
                log.error("%s", ProcessGroupError())
                os._exit(ProcessGroupError.exit_code)

    def wait(self, work: Any) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            self.is_whole = False
            raise ProcessGroupError from error

    def sum(self, *values: float) -> list[float]:
        self.wait(dist.all_reduce(x := torch.tensor(values, dtype=torch.float64), async_op=True))
        return x.tolist()

    def tell(self, message: bytes = b"", sender: int = 0) -> bytes:
        """Every process calls this, and gets the sender's message."""
        self.wait(dist.broadcast(length := torch.tensor([len(message)]), sender, async_op=True))
        data = torch.frombuffer(bytearray(message.ljust(int(length))[: int(length)] + b" "), dtype=torch.uint8)
        self.wait(dist.broadcast(data, sender, async_op=True))
        return data.numpy().tobytes()[:-1]

    def pass_on(self, x: Tensor, sender: int, receiver: int) -> Tensor:
        try:
            dist.send(x, receiver) if self.rank == sender else dist.recv(x, sender)
        except RuntimeError as error:
            self.is_whole = False
            raise ProcessGroupError from error
        return x

    def _measure_rate(self) -> float:
        """Bytes a second that a sum over all takes in."""
        self.sum(0)
        start = time.perf_counter()
        x = torch.zeros(2**18)
        self.wait(dist.all_reduce(x, async_op=True))
        return x.nbytes / (time.perf_counter() - start)

    def leave(self) -> None:
        self._ended.set()
        if self.is_whole:  # otherwise this would wait for the others; the process is about to end
            self._heart.join()
            dist.destroy_process_group()


@contextlib.contextmanager
def joined(claim: int, report: Callable[[], int | None]) -> Iterator[ProcessGroup | None]:
    """The process with the highest claim leads; among equals, the lowest rank."""
    if (launch := launched()) is None:
        yield None
        return
    rank, size, *local = launch
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    try:
        store, rank = _introduce(next(dist.rendezvous("env://", rank, size, timeout=_MEETING))[0], rank, size, claim)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_FOR_EVER)
        process_group = ProcessGroup(local[0], local[1], report)
    except RuntimeError as error:
        raise ShoestringError(
            f"the processes could not connect ({str(error).splitlines()[0]}).\n"
            "On several machines, set GLOO_SOCKET_IFNAME on each to its network interface, such as eth0."
        ) from error
    try:
        yield process_group
    finally:
        process_group.leave()
