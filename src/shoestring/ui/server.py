"""Serving the page, on this machine alone."""

import contextlib
import logging
import os
import secrets
import threading
import webbrowser
from pathlib import Path

from waitress.server import create_server

from shoestring.display.console import say, show
from shoestring.errors import InputError
from shoestring.ui.app import create_app
from shoestring.ui.playground import Playground
from shoestring.ui.workspace import UPLOAD_LIMIT, Workspace

_BUFFER_BYTES = 2**20  # of a reply that the browser has not taken yet


def _open_in_browser(workspace: Workspace, address: str) -> None:
    """Through a file that only this user can read, since every user can see a program's arguments."""
    path = workspace.page / "open.html"
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={address}">')
    threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()


def serve(runs: Path, port: int, *, opens_browser: bool) -> None:
    workspace = Workspace(runs.resolve())
    try:
        workspace.page.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {runs}: {error.strerror}.\nChoose another --runs.") from None
    token = secrets.token_hex(16)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request has to wait
    with contextlib.closing(Playground()) as playground:
        try:
            server = create_server(
                create_app(workspace, token, playground),
                host="127.0.0.1",
                port=port,
                threads=6,
                max_request_body_size=UPLOAD_LIMIT,
                outbuf_high_watermark=_BUFFER_BYTES,
            )
        except OSError as error:
            raise InputError(f"cannot use port {port}: {error.strerror}.\nGive another --port, or none.") from None
        address = f"http://127.0.0.1:{server.effective_port}/{token}/"  # type: ignore[union-attr]
        say(f"Shoestring keeps its runs in {workspace.root}. Ctrl-C closes the page; runs go on. Open:")
        show(address)
        if opens_browser:
            _open_in_browser(workspace, address)
        server.run()
