"""The README's budgets, on a machine with more cores than this one."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
# Its disk is large too, whatever is free on this one.
WITH_THREADS = """
import atexit, shutil, sys, torch
from shoestring import cli
from shoestring.system.machine import peak_bytes
atexit.register(lambda: print(peak_bytes()))
usage = shutil.disk_usage(".")._replace(free=10**12)
shutil.disk_usage = lambda _: usage
torch.set_num_threads(int(sys.argv.pop(1)))
cli.main()
"""


def with_threads(threads, *arguments):
    """The command's measured peak, and what it said."""
    command = [sys.executable, "-c", WITH_THREADS, str(threads), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return int(result.stdout.split()[-1]), result.stderr


def test_a_fine_tune_on_64_threads_stays_in_its_budget(text_file, tmp_path):
    flags = ["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--lora=16", "--steps=1", "--batch=1", "--seq=512"]
    flags += ["--eval-every=0", "--no-compare"]
    peak, said = with_threads(64, "train", text_file, *flags, "--memory=900MB", "--out", tmp_path / "run")
    assert peak <= 900e6
    assert "of the 64 threads" not in said


def test_a_large_model_is_planned_by_leaving_threads_idle(text_file):
    peak, said = with_threads(24, "plan", text_file, "--model=1b", "--ternary", "--memory=1.9GB")
    assert peak <= 1.9e9
    assert "Using 7 of the 24 threads" in said
