"""Serves Ollama (the program that $OLLAMA names) and llama-server, each on a loopback port of its own."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    address: str
    environment: dict[str, str]

    def post(self, path: str, **body: object) -> dict:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{self.address}{path}", json.dumps(body).encode(), headers)
        with _DIRECT.open(request, timeout=300) as response:
            return json.load(response)

    def shell(self, command: str, stdin: str = "") -> str:
        """Run a command as a user of this server would."""
        result = subprocess.run(command, shell=True, env=self.environment, input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _serving(command: list[str], server: Server, health: str, log: Path) -> Iterator[Server]:
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=server.environment, stdout=output, stderr=output) as process,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with contextlib.suppress(OSError), _DIRECT.open(f"http://{server.address}{health}", timeout=60):
                    break
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def ollama(home: Path) -> contextlib.AbstractContextManager[Server]:
    """Its store is `home / "models"`."""
    program = os.environ.get("OLLAMA", "ollama")
    address = f"127.0.0.1:{_free_port()}"
    environment = os.environ | {
        "PATH": os.pathsep.join(filter(None, [os.path.dirname(program), os.environ["PATH"]])),
        "HOME": str(home),
        "OLLAMA_HOST": address,
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "no_proxy": "127.0.0.1",
    }
    return _serving([program, "serve"], Server(address, environment), "/api/version", home / "ollama.log")


def llama_server(model: Path, *options: str) -> contextlib.AbstractContextManager[Server]:
    port = _free_port()
    program = os.path.join(os.environ.get("LLAMA_CPP", ""), "llama-server")
    command = [program, "-m", str(model), "--port", str(port), "--threads", "1", *options]
    return _serving(command, Server(f"127.0.0.1:{port}", dict(os.environ)), "/health", model.with_suffix(".log"))
