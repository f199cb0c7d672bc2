"""Runs llama.cpp's programs: from $LLAMA_CPP if that names their folder, else from the PATH."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from support import servers


def run(program: str, model: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    return run_plain(program, "-m", model, *arguments)


def run_plain(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [os.path.join(os.environ.get("LLAMA_CPP", ""), f"llama-{program}"), *arguments]
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if result.returncode:
        raise RuntimeError(result.stderr[-3000:])
    return result


def quantize(model: Path, out: Path, quant: str) -> Path:
    run_plain("quantize", model, out, quant)
    return out


def token_ids(model: Path, text: Path, *, controls: bool = False) -> list[int]:
    """With `controls`, the names of control tokens stand for them, as in a rendered chat."""
    options = [] if controls else ["--no-parse-special"]
    return json.loads(run("tokenize", model, "-f", text, "--ids", "--no-escape", *options).stdout)


def perplexity(model: Path, text: Path, seq: int, chunks: int) -> float:
    for _ in range(3):  # on a busy machine, it has exited with success and without its last line
        result = run("perplexity", model, "-f", text, "-c", seq, "-b", seq, "--chunks", chunks, "--no-escape")
        if found := re.search(r"Final estimate: PPL = (\S+)", result.stdout + result.stderr):
            return float(found[1])
    raise RuntimeError(result.stderr[-3000:])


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
            nats, count = nats + loaded._runner.loss(Batch([sample])), count + seq - 1 - seq // 2
    return float(np.exp(nats / count))


def log_probabilities(model: Path, text: Path, seq: int, adapter: Path | None = None):
    """The first chunk's ids, and llama.cpp's log-probabilities after each token of its second half but the last."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "logits")
        options = ["-c", seq, "-b", seq, "--chunks", 1, "--no-escape", "--kl-divergence-base", path]
        run("perplexity", model, "-f", text, *options, *(["--lora", adapter] if adapter else []))
        # A magic word, three sizes and the tokens. Then for each token a scale, a least value and 16-bit codes.
        _, vocab, _, *ids = np.fromfile(path, np.int32, 3 + seq, offset=8).tolist()
        rows = np.fromfile(path, np.uint16, offset=8 + 4 * (3 + seq)).reshape(seq - 1 - seq // 2, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T
    return ids, torch.from_numpy(rows[:, 4 : 4 + vocab] * scale[:, None] + least[:, None]).log_softmax(1)


def logit_agreement(
    model: Path, text: Path, seq: int, adapter: Path | None = None, ours: Path | None = None
) -> tuple[float, float]:
    """The mean KL divergence of our probabilities from llama.cpp's, and how often the likeliest token is the same.

    Over the second half of the first chunk. `ours` is the model to open here, if it is not the same file.
    """
    import shoestring
    from shoestring.data.sampling.batches import IGNORED, Batch, Sample

    ids, theirs = log_probabilities(model, text, seq, adapter)
    sample = Sample.of(np.array(ids))
    sample.targets_S[: seq // 2] = IGNORED
    with shoestring.load(ours or model, seq=seq) as loaded:
        found = loaded._runner.logits(Batch([sample])).log_softmax(1)
    divergence = (theirs.exp() * (theirs - found)).sum(1).mean()
    return float(divergence), float((theirs.argmax(1) == found.argmax(1)).float().mean())


def reply(model: Path, question: str, adapter: Path | None = None) -> str:
    """Greedy, through the chat template in the file."""
    options = ["--jinja", "-cnv", "-st", "--temp", 0, "-n", 64, "-c", 256, "--no-display-prompt", "--no-escape"]
    for _ in range(3):  # on a busy machine, it exits with success before it has printed everything
        printed = run("completion", model, "-p", question, *options, *(["--lora", adapter] if adapter else [])).stdout
        if "[end of text]" in printed:
            break
    return printed


def tokens_per_s(model: Path) -> float:
    return json.loads(run("bench", model, "-p", 0, "-n", 64, "-r", 3, "-o", "json").stdout)[0]["avg_ts"]


def prompt_tokens_per_s(model: Path) -> float:
    return json.loads(run("bench", model, "-p", 256, "-n", 0, "-r", 2, "-o", "json").stdout)[0]["avg_ts"]


def embeddings(model: Path, texts: list[str]) -> np.ndarray:
    """A row for each text, not normalized. From the server, as llama-embedding may exit before it has printed all."""
    with servers.llama_server(model, "--embeddings") as server:
        found = server.post("/embeddings", input=texts, embd_normalize=-1)
    return np.array([each["embedding"][0] for each in sorted(found, key=lambda each: each["index"])])


def rerank_logits(model: Path, query: str, passages: list[str]) -> np.ndarray:
    with servers.llama_server(model, "--reranking") as server:
        found = server.post("/rerank", query=query, documents=passages)["results"]
    return np.array([each["relevance_score"] for each in sorted(found, key=lambda each: each["index"])])
