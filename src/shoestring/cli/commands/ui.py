"""`ui`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from shoestring.errors import InputError
from shoestring.extras import need


def ui(
    *,
    runs: Annotated[
        str, Parameter(help="The folder of the runs and their data. Default: runs.", metavar="DIR")
    ] = "runs",
    port: Annotated[int, Parameter(help="On 127.0.0.1. Default: any that is free.", metavar="N")] = 0,
    browser: Annotated[bool, Parameter(negative="--no-browser", help="Open the page. Default: yes.")] = True,
) -> None:
    """Open a page in the browser that goes from a spreadsheet to a model."""
    if not 0 <= port < 2**16:
        raise InputError(f"--port cannot be {port}.\nGive a number up to 65535, or leave it out.")
    for library in ("flask", "waitress"):
        need(library, "the page")
    from shoestring.ui.server import serve

    serve(Path(runs).expanduser(), port, opens_browser=browser)
