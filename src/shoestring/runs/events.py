"""events.jsonl: alarms and probes, one flat object a line. Unlike the metrics, it is never cut back."""

import datetime
import re
from pathlib import Path

from shoestring.runs.metrics import Metrics

_SECRETS = re.compile(r"(?<=://)([^/\s:@]*):[^/\s]*(?=@)|(://[^\s?]+\?)[^\s=]+=[^\s'\"]*")


def redacted(text: str) -> str:
    """Without the passwords and queries of its URLs."""
    return _SECRETS.sub(lambda match: f"{match[2]}***" if match[2] else f"{match[1]}:***", text)


class Events(Metrics):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "events.jsonl")

    def note(self, step: int, event: str, **fields: str) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.append({"step": step, "time": now, "event": event, **fields})
