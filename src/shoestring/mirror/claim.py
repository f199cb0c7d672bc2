"""Keeps two machines from writing one mirror. The claim is a file that its owner renews, and that expires."""

import json
import os
import socket
import time
import uuid
from typing import Any

import psutil

from shoestring.errors import InputError
from shoestring.mirror.remotes import Remote
from shoestring.settings.units import format_duration

_NAME = "shoestring-claim.json"
_MISSED_BEATS = 3


class ClaimLost(Exception):
    pass


def _has_died_here(claim: dict[str, Any]) -> bool:
    if claim["host"] != socket.gethostname():
        return False
    try:
        process = psutil.Process(claim["pid"])
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - claim["started"]) > 2
    except psutil.NoSuchProcess:
        return True


class Claim:
    def __init__(self, remote: Remote, where: str) -> None:
        self._remote = remote
        self.owner = uuid.uuid4().hex[:8]
        if (other := self._read()) and not _has_died_here(other):
            left = other["time"] + _MISSED_BEATS * remote.beat_s - time.time()
            if left > 0:
                raise InputError(
                    f"another run, on {other['host']}, is writing to {where}.\n"
                    f"Stop it, or choose another --mirror. If it died, its claim expires in {format_duration(left)}."
                )
        self._write()
        if (found := self._read()) is None or found["owner"] != self.owner:
            raise InputError(f"another run has just begun to write to {where}.\nStop one of the two.")

    def _read(self) -> dict[str, Any] | None:
        try:
            found = json.loads(self._remote.read(_NAME) or b"")
            return {key: found[key] for key in ("owner", "host", "pid", "started", "time")}
        except (ValueError, KeyError, TypeError):  # none, or one whose writer was cut off
            return None

    def _write(self) -> None:
        process = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        self._remote.write(_NAME, json.dumps({"owner": self.owner, **process, "time": time.time()}).encode())

    def check(self) -> None:
        if (found := self._read()) and found["owner"] != self.owner:
            raise ClaimLost(f"another run, on {found['host']}, has taken over the mirror")

    def renew(self) -> None:
        self.check()
        self._write()

    def release(self) -> None:
        self.check()
        self._remote.remove([_NAME])
