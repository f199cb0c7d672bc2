"""`--grow`: events such as "at 30% of the run: width 512, 8 layers"."""

import re
from typing import NamedTuple

_EXAMPLE = 'write it as "30%: width 512, 8 layers", "step 200: rank 64" or "plateau: 12 layers"'
_WHEN = re.compile(r"(?:at )?(?:(\d+(?:\.\d+)?) ?%(?: of the run)?|(?:step )?(\d+))|(?:(?:on|at) )?(?:a )?plateau")
_LIMITS = {"width": 2**20, "layers": 256, "ff": 2**20, "rank": 2**20}


class Growth(NamedTuple):
    """Without a step or a share of the run, it waits for a plateau."""

    text: str
    step: int | None = None
    share: float | None = None
    width: int = 0
    layers: int = 0
    ff: int = 0
    rank: int = 0

    def after(self, span: int) -> int | None:
        """The step after which it happens, in a run of that many."""
        return self.step if self.share is None else max(1, round(self.share * span))


def _size(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([a-z]+) ?=? ?(\d+)|(\d+) ([a-z]+)", text.strip())
    if match is None or (name := match[1] or match[4]) not in _LIMITS:
        raise ValueError(f"it can set {', '.join(_LIMITS)}; {_EXAMPLE}")
    if not 0 < (size := int(match[2] or match[3])) <= _LIMITS[name]:
        raise ValueError(f"{name} must be from 1 to {_LIMITS[name]:,}")
    return name, size


def parse_growth(text: str) -> Growth:
    when, colon, what = " ".join(text.lower().split()).partition(":")
    if not colon or not (match := _WHEN.fullmatch(when.strip())):
        raise ValueError(_EXAMPLE)
    step = int(match[2]) if match[2] else None
    share = float(match[1]) / 100 if match[1] else None
    if step == 0 or (share is not None and not 0 < share < 1):
        raise ValueError("it must come after the first step and before the last")
    sizes = [_size(part) for part in what.split(",")]
    if len(dict(sizes)) < len(sizes):
        raise ValueError("it sets one size twice")
    return Growth(text, step, share, **dict(sizes))
