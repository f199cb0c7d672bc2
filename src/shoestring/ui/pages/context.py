"""What the routes share: finding what an address names, and nothing else."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import flask
from werkzeug.wrappers import Response

from shoestring.ui.playground import Playground
from shoestring.ui.runs import Run
from shoestring.ui.workspace import Dataset, Workspace

Reply = str | Response | tuple[str, int]
_A_PAGE = 20  # rows


def workspace() -> Workspace:
    found: Workspace = flask.current_app.config["WORKSPACE"]
    return found


def playground() -> Playground:
    found: Playground = flask.current_app.config["PLAYGROUND"]
    return found


def find_run(name: str) -> Run:
    if name not in workspace().run_names():
        flask.abort(404)
    return Run(workspace(), name)


def finished_run(name: str) -> Run:
    """Any other is sent back to its training."""
    run = find_run(name)
    if run.phase != "finished":
        flask.abort(go_to("train.show", name=name))
    return run


def find_dataset(name: str) -> Dataset:
    return next((each for each in workspace().datasets() if each.name == name), None) or flask.abort(404)


def go_to(endpoint: str, **values: Any) -> Response:
    return flask.redirect(flask.url_for(endpoint, **values), 303)


def inside_the_runs(path: Path) -> Path:
    """Whatever links it goes through."""
    if not (path.exists() and path.resolve().is_relative_to(workspace().root)):
        flask.abort(404)
    return path


def download(path: Path, name: str | None = None) -> Response:
    """Always as a file to save, so that a browser never runs what is in it."""
    return flask.send_file(inside_the_runs(path), "application/octet-stream", as_attachment=True, download_name=name)


@dataclass(frozen=True)
class Paging:
    total: int

    @property
    def pages(self) -> int:
        return max(1, math.ceil(self.total / _A_PAGE))

    @property
    def page(self) -> int:
        return min(max(1, flask.request.args.get("page", 1, int)), self.pages)

    def address(self, page: int) -> str:
        return "?" + urlencode(flask.request.args.to_dict() | {"page": page})

    @property
    def start(self) -> int:
        return (self.page - 1) * _A_PAGE

    @property
    def stop(self) -> int:
        return min(self.total, self.page * _A_PAGE)
