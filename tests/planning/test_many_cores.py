"""The README's budgets, on a machine with more cores than this one."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
# Its disk is large too, whatever is free on this one.
WITH_THREADS = """
import shutil, sys, torch
from shoestring import cli
usage = shutil.disk_usage(".")._replace(free=10**12)
shutil.disk_usage = lambda _: usage
torch.set_num_threads(int(sys.argv.pop(1)))
cli.main()
"""
SMOL = ["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--lora=16", "--memory=900MB"]


@pytest.mark.parametrize(("threads", "flags"), [(64, SMOL), (24, ["--model=1b", "--ternary", "--memory=1.9GB"])])
def test_they_hold_and_say_when_threads_are_left_idle(text_file, threads, flags):
    command = [sys.executable, "-c", WITH_THREADS, str(threads), "plan", text_file, *flags, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert plan["peak_bytes"] <= plan["budget_bytes"]
    assert ("Using 7 of the 24 threads" in result.stderr) == (threads == 24)
