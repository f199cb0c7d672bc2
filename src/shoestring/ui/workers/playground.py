"""Keeps a run's model loaded, and answers requests: a line of JSON in, lines of JSON and an empty line out."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shoestring.errors import ShoestringError
from shoestring.inference.model import WORTH_PACKING, LanguageModel
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.training.start_model import start_model


class Models:
    """The tuned model, and the one that it began with."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        stored = folder.written_settings()
        self._settings = Settings(memory=stored.memory, threads=stored.threads)
        self._loaded: dict[bool, LanguageModel] = {}

    def _model(self, *, is_tuned: bool) -> LanguageModel:
        if is_tuned not in self._loaded:
            if self._settings.memory and self._loaded:  # each plans with the whole budget, so they take turns
                self._loaded.popitem()[1].close()
            model = str(self._folder.path) if is_tuned else start_model(self._folder)
            loaded = LanguageModel(model, None, self._settings, lambda *_: None, packs_from=WORTH_PACKING)
            self._loaded[is_tuned] = loaded
        return self._loaded[is_tuned]

    def answer(self, request: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        model = self._model(is_tuned=request["is_tuned"])
        if "messages" not in request:
            search = {"passages": [*map(Path, request["passages"])]} if request["passages"] else {}
            asked = (request["text"], request["second"]) if request["second"] else request["text"]
            yield {"result": asdict(model.predict([asked], **search)[0])}
        elif self._folder.record().tokenizer_config.get("chat_template"):
            yield from ({"text": text} for text in model.stream_chat(request["messages"], **request["options"]))
        else:
            yield from (
                {"text": text} for text in model.stream(request["messages"][-1]["content"], **request["options"])
            )


def main(run: Path) -> None:
    replies = open(sys.stdout.fileno(), "w", newline="\n", closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr  # what a library prints is no reply
    models = Models(RunFolder.existing(run))
    for line in sys.stdin:  # it ends when the server does
        try:
            for reply in models.answer(json.loads(line)):
                print(json.dumps(reply), file=replies, flush=True)
        except ShoestringError as error:
            print(json.dumps({"error": str(error)}), file=replies)
        print(file=replies, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
