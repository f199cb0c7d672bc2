"""Runs llama.cpp's programs: from $LLAMA_CPP if that names their folder, else from the PATH."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np


def run(program: str, model: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [os.path.join(os.environ.get("LLAMA_CPP", ""), f"llama-{program}"), "-m", model, *arguments]
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if result.returncode:
        raise RuntimeError(result.stderr[-3000:])
    return result


def token_ids(model: Path, text: Path) -> list[int]:
    return json.loads(run("tokenize", model, "-f", text, "--ids", "--no-parse-special", "--no-escape").stdout)


def perplexity(model: Path, text: Path, seq: int, chunks: int) -> float:
    result = run("perplexity", model, "-f", text, "-c", seq, "-b", seq, "--chunks", chunks, "--no-escape")
    return float(re.findall(r"Final estimate: PPL = (\S+)", result.stdout + result.stderr)[0])


def our_perplexity(model: Path, text: Path, seq: int, chunks: int) -> float:
    """Over the tokens that llama.cpp scores: the second half of each chunk."""
    import shoestring
    from shoestring.data.sampling.batches import IGNORED, Batch, Sample

    with shoestring.load(model, seq=seq) as loaded:
        start, nats, count = loaded._tokenizer.start, 0.0, 0
        ids = start + loaded._tokenizer.encode(text.read_text(encoding="utf-8"))
        for chunk in range(chunks):
            sample = Sample.of(np.array(start + ids[chunk * seq + len(start) : (chunk + 1) * seq]))
            sample.targets_S[: seq // 2] = IGNORED
            nats, count = nats + loaded._passes.loss(Batch([sample])), count + seq - 1 - seq // 2
    return float(np.exp(nats / count))


def reply(model: Path, question: str) -> str:
    """Greedy, through the chat template in the file."""
    options = ["--jinja", "-cnv", "-st", "--temp", 0, "-n", 64, "-c", 256, "--no-display-prompt", "--no-escape"]
    return run("completion", model, "-p", question, *options).stdout


def tokens_per_s(model: Path) -> float:
    return json.loads(run("bench", model, "-p", 0, "-n", 64, "-r", 3, "-o", "json").stdout)[0]["avg_ts"]
