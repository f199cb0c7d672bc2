"""`report`."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import RunPath
from shoestring.cli.flags import takes_settings
from shoestring.display.console import say, show
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.runs.comparison import read_comparison
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.system.files import has_mark, write_text


@takes_settings(["memory", "threads"])
def report(
    run: RunPath,
    /,
    *,
    out: Annotated[str | None, Parameter(help="The page to write. Default: report.html in the run.")] = None,
    examples: Annotated[
        int | None, Parameter(help="Ask this many. Default: all that are held out, or else 200 taught.", metavar="N")
    ] = None,
    **settings: object,
) -> None:
    """Write one HTML page: a run's curves and scores, and a fine-tune's answers before and after."""
    from shoestring.display.report import SIGNATURE, page

    folder = RunFolder.existing(Path(run).expanduser())
    path = Path(out).expanduser() if out else folder.path / "report.html"
    given = Settings.parse(settings)
    if examples is not None and examples < 1:
        raise InputError(f"--examples cannot be {examples}.\nGive 1 or more.")
    if os.path.lexists(path) and not has_mark(path, SIGNATURE):
        raise InputError(
            f"{path} already exists, and is no earlier report. It was left as it is.\nChoose another --out."
        )
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent} is not a folder that can be written to.\nChoose another --out.")
    from shoestring.training.comparison import can_compare, compare
    from shoestring.training.estimate.other_work import MOST_ASKED

    comparison = read_comparison(folder.path, folder.record().model_step)
    remarks = []
    is_complete = comparison and len(comparison.scored) >= min(comparison.examples, MOST_ASKED) and not examples
    if can_compare(folder) and not (is_complete and comparison and comparison.everyday):
        try:
            with Display() as display:
                comparison = compare(folder, given, display.progress, examples or MOST_ASKED)
        except InputError as error:
            remarks.append(f"The model was not asked for this page: {' '.join(str(error).splitlines())}")
            say(f"warning: {remarks[0]}")
        if comparison and examples is None and os.access(folder.path, os.W_OK):
            comparison.write(folder.path)
    write_text(path, page(folder, comparison, remarks))
    show(f"Wrote {path}.")
