"""The version of each stored format. docs/reference/run-folder.md describes them."""

from pathlib import Path

from shoestring.errors import InputError
from shoestring.settings import RUN_FORMAT

RUN = RUN_FORMAT  # `migrate.py` says how the earlier ones differ
CHECKPOINT = 3  # 1 had only float32, and every weight; 2 had no 8-bit weights
TOKENS = 1  # also covers how text is split, held out and ordered, on which a resumed run's bits depend
PACKED_BASE = 1  # also covers the rotation and the rounding, on which a resumed run's bits depend
ANSWERS = 2  # what an unfinished `predict` leaves; 1 did not say which answers were cut off, so its work is redone
GENERATED = 1
COMPARISON = 2  # 1 had a drift of the loss in place of the everyday questions
SYNTH = 1  # the journal beside a file that `synth` writes
REFERENCE = 1
MIRROR = 1
LOOP = 1  # the folder of `shoestring.loop.Checkpointer`


def require_known(found: int, newest: int, path: Path) -> None:
    if found > newest:
        raise InputError(
            f"{path} is in format {found}, and this Shoestring reads up to format {newest}.\n"
            "Upgrade Shoestring. Nothing was changed."
        )
