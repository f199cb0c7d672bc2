"""Writes a run's data anew with its corrections, which are then taught and never tested on."""

import sys
from pathlib import Path

from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import Conversation, Labelled
from shoestring.data.readers.sources import find_sources
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder
from shoestring.settings.run_config import default
from shoestring.settings.schema import HELD_OUT
from shoestring.tasks import task_named
from shoestring.training.setup.texts import scan_data, split, without_remarks
from shoestring.ui.rows import RowFile


def main(folder: RunFolder, corrections: RowFile, out: Path) -> None:
    config = folder.config()
    reading = ReaderOptions.of(config, task_named(config.objective).records)
    with without_remarks():
        scans = scan_data(find_sources(config.data or ()), config, reading, lambda *_: None)
    texts = split(*scans, default(config.hold_out, HELD_OUT))
    labelled = [Labelled.of(row.prompt, row.completion) for row in corrections]
    corrected = {
        each.question: each if reading.kind == "labelled" else Conversation(each.messages) for each in labelled
    }
    pieces = [((piece, piece.held_out) for piece in texts.train.pieces())]
    if texts.val and not texts.validates_on_taught:
        pieces.append((piece, True) for piece in texts.val.pieces())
    validation = out / "validation.jsonl"
    with (out / "train.jsonl").open("w", encoding="utf-8") as taught, validation.open("w", encoding="utf-8") as tested:
        for piece, is_held_out in (pair for each in pieces for pair in each):
            if piece.conversation is None:
                raise InputError("this run learned plain text, which has no answers to correct.\nStart from a table.")
            if isinstance(piece.conversation, Labelled) and piece.conversation.text_pair is not None:
                raise InputError(
                    "this run learned pairs of texts.\nAdd the corrections to your file, and drop it again."
                )
            if piece.conversation.question not in corrected:
                print(piece.conversation.as_json(), file=tested if is_held_out else taught)
        taught.writelines(each.as_json() + "\n" for each in corrected.values())
    if not validation.stat().st_size:
        validation.unlink()


if __name__ == "__main__":
    try:
        main(RunFolder.existing(Path(sys.argv[1])), RowFile(Path(sys.argv[2])), Path(sys.argv[3]))
    except InputError as error:
        sys.exit(str(error))
