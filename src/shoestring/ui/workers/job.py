"""Waits for a job's turn, runs its command in this same process, and writes down how that ended."""

import runpy
import sys
import time
import traceback
from pathlib import Path

from shoestring.system.files import write_json
from shoestring.ui.jobs import Job


def _wait_for_turn(job: Job, runs: Path) -> None:
    from shoestring.ui.workspace import Workspace

    while Workspace(runs).busy_with(before=job.request["time"]):
        time.sleep(1)


def main(job: Job) -> None:
    request = job.request
    code: object = 0
    try:
        if request["queue"]:
            _wait_for_turn(job, Path(request["queue"]))
        job.began_file.touch()
        sys.argv[1:] = request["arguments"]
        runpy.run_module(request["module"], run_name="__main__")
    except SystemExit as ending:
        code = ending.code or 0
    except Exception:
        traceback.print_exc()
        code = 1
    write_json(job.exit_file, {"code": code})


if __name__ == "__main__":
    main(Job(Path(sys.argv[1])))
