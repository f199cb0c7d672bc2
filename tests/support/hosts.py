"""Two hosts on one Linux machine: network namespaces with a cable between them. It needs root and iproute2."""

import contextlib
import json
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    name: str
    number: int

    def torchrun(self, *arguments: object, restarts: int = 0, **options: Any) -> subprocess.Popen[Any]:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            f"--node-rank={self.number}",
            "--master-addr=10.77.0.1",
        ]
        command = ["env", "GLOO_SOCKET_IFNAME=wire", sys.executable, *launcher, f"--max-restarts={restarts}"]
        return subprocess.Popen(["ip", "netns", "exec", self.name, *command, *map(str, arguments)], **options)

    def sent_bytes(self) -> int:
        return int(
            json.loads(_ip("-n", self.name, "-json", "-stats", "link", "show", "wire"))[0]["stats64"]["tx"]["bytes"]
        )

    def processes(self) -> list[int]:
        return [int(pid) for pid in _ip("netns", "pids", self.name).split()]


@contextlib.contextmanager
def two_hosts() -> Iterator[list[Host]]:
    hosts = [Host(f"shoestring-{uuid.uuid4().hex[:8]}", number) for number in (0, 1)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host.name)
            stack.callback(_ip, "netns", "delete", host.name)
        _ip("-n", hosts[0].name, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", hosts[1].name)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"10.77.0.{host.number + 1}/24", "dev", "wire")
            for link in ("wire", "lo"):
                _ip("-n", host.name, "link", "set", link, "up")
        yield hosts
