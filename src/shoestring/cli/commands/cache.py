"""`cache`."""

import json
import shlex
import time
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import Json
from shoestring.display.console import say, show
from shoestring.runs.cache import entries, remove, require_writable, shared_cache
from shoestring.settings.units import counted, format_size
from shoestring.system.temporary import temporary_folder


def cache(
    *,
    clear: Annotated[bool, Parameter(help="Delete them. Runs make them again when needed.")] = False,
    cache: Annotated[str | None, Parameter(help="The folder that `train --cache` named. Default: yours.")] = None,
    as_json: Json = False,
) -> None:
    """Show or delete the packed copies of models that LoRA runs share."""
    folder = shared_cache(cache)
    if clear:
        with temporary_folder():  # making one removes those of killed commands
            pass
    if clear and folder.exists():
        require_writable(folder)
        removed = [entry for entry in entries(folder) if remove(entry)]
        say(f"Deleted {counted(len(removed), 'packed base')}, {format_size(sum(e.size_bytes for e in removed))}.")
    found = entries(folder)
    if as_json:
        print(json.dumps({"path": folder, "entries": [asdict(entry) for entry in found]}, default=str))
        return
    for entry in found:
        day = time.strftime("%Y-%m-%d", time.localtime(entry.last_used))
        show(f"{format_size(entry.size_bytes):>8}  last used {day}  {entry.model or entry.path.name}")
    show(f"{folder} holds {counted(len(found), 'packed base')}, {format_size(sum(e.size_bytes for e in found))}.")
    if found and clear:
        say("Those are in use. Try again when their runs have ended.")
    elif found:
        say("To delete them: shoestring cache --clear" + (f" --cache {shlex.quote(cache)}" if cache else ""))
