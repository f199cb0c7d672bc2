"""Step 5: a run's model as a file to take away, and the commands that run it."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import flask

from shoestring.ui.jobs import Job, as_command, as_flags
from shoestring.ui.pages.context import Reply, download, finished_run, go_to, inside_the_runs, playground
from shoestring.ui.runs import Run, side_job

routes = flask.Blueprint("export", __name__, url_prefix="/runs/<name>/export")
_CHUNK_BYTES = 2**18
_USAGE = re.compile(r"^With ([\w.]+): +(.*)$", re.MULTILINE)
_PIPELINE = 'from transformers import pipeline\n\nmodel = pipeline("{task}", "{{folder}}")\nprint({call})'
_SENTENCES = 'from sentence_transformers import {loader}\n\nmodel = {loader}("{{folder}}")\nprint({call})'
_ASKING = 'model([dict(role="user", content="Your question")], do_sample=False)[0]["generated_text"][-1]["content"]'
_PYTHON = {  # by objective; all others write text
    "classify": _PIPELINE.format(task="text-classification", call='model("Your text")'),
    "tag": _PIPELINE.format(task="token-classification", call='model("Your text", aggregation_strategy="first")'),
    "masked": _PIPELINE.format(task="fill-mask", call='model("Your " + model.tokenizer.mask_token)'),
    "embed": _SENTENCES.format(loader="SentenceTransformer", call='model.encode(["Your text"])'),
    "rerank": _SENTENCES.format(loader="CrossEncoder", call='model.predict([("Your question", "A passage")])'),
}


def _python(run: Run, folder: str) -> str:
    writing = _PIPELINE.format(task="text-generation", call=_ASKING if run.chats else 'model("Your text")')
    return _PYTHON.get(run.kind.objective, writing).format(folder=folder)


@dataclass(frozen=True)
class Export:
    run: Run
    format: str

    @property
    def folder(self) -> Path:
        """A run that is given more steps has a new model."""
        assert self.run.record
        return self.run.path / "exports" / f"{self.format}-step-{self.run.record.model_step}"

    @property
    def path(self) -> Path:
        stem = re.sub(r"[^\w.-]+", "-", self.run.name).lstrip("-.") or "model"
        return self.folder / (f"{stem}.gguf" if self.format == "gguf" else stem)

    @property
    def job(self) -> Job:
        return side_job(self.folder)

    @property
    def is_ready(self) -> bool:
        return self.path.exists() and not self.job.is_live

    @property
    def arguments(self) -> list[str]:
        """It runs in the export's folder, so the commands that it prints work wherever the files are saved."""
        settings = {"format": self.format, "out": self.path.name, **self.run.limits}
        return ["export", str(self.run.path), *as_flags(settings)]

    @property
    def command(self) -> str:
        return as_command(self.arguments)

    @property
    def files(self) -> list[Path]:
        found = (self.path if self.format == "hf" else self.folder).rglob("*")
        return sorted((file for file in found if file.is_file() and ".job" not in file.parts), key=_largest_first)

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def usage(self) -> dict[str, str]:
        """Commands by the program that they are for."""
        if self.format == "hf":
            return {"Python": _python(self.run, self.path.name)}
        return {program: command.replace(" && ", "\n") for program, command in _USAGE.findall(self.job.log)}


def _largest_first(file: Path) -> int:
    return -file.stat().st_size


def _exports(run: Run) -> dict[str, Export]:
    has_gguf = run.writes_text or run.kind.objective == "embed"
    return {format: Export(run, format) for format in (("gguf", "hf") if has_gguf else ("hf",))}


def _find(name: str, format: str) -> Export:
    return _exports(finished_run(name)).get(format) or flask.abort(404)


@routes.get("")
def show(name: str) -> str:
    run = finished_run(name)
    return flask.render_template("export.html", run=run, exports=_exports(run).values())


@routes.post("/<format>")
def start(name: str, format: str) -> Reply:
    export = _find(name, format)
    if not export.path.exists():
        playground().close()
        export.job.start(export.arguments, cwd=export.folder)
    return go_to("export.show", name=name)


class _Pipe(io.RawIOBase):
    """What a zip file has written so far. It cannot seek, so the archive is written in one pass."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, chunk: Any) -> int:
        self._chunks.append(bytes(chunk))
        return len(self._chunks[-1])

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def _zipped(files: list[Path], top: Path) -> Iterator[bytes]:
    """As it is sent, so it takes neither disk nor memory."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for path in files:
            info = zipfile.ZipInfo.from_file(path, path.relative_to(top))
            with path.open("rb") as file, archive.open(info, "w") as member:
                while chunk := file.read(_CHUNK_BYTES):
                    member.write(chunk)
                    yield pipe.take()
    yield pipe.take()


@routes.get("/<format>/<file>")
def save(name: str, format: str, file: str) -> Reply:
    export = _find(name, format)
    if not export.is_ready:
        flask.abort(404)
    if format == "gguf":
        return download(next((each for each in export.files if each.name == file), None) or flask.abort(404))
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(export.path.name)}.zip"}
    archive = _zipped([*map(inside_the_runs, export.files)], export.folder)
    return flask.Response(archive, headers=headers, mimetype="application/zip")
