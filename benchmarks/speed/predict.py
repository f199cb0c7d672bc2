"""`predict` beside transformers' `generate` and llama.cpp's server, on the same prompts, greedy.

Each time is that of a whole command, loading included. Answers differ a little, so their tokens are counted.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.weigh import cpu_name, shoestring, weigh

PORT = 8791


def run_transformers(options: argparse.Namespace, prompts: list[str]) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    prompts = sorted(prompts, key=len)
    for start in range(0, len(prompts), options.peer):
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + options.peer]]
        batch = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=options.max_tokens, do_sample=False)
        for answer in tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True):
            print(json.dumps({"prediction": answer}))


def llama_server(options: argparse.Namespace, model: Path, prompts: list[str], slots: int) -> list[str]:
    program = os.path.join(os.environ.get("LLAMA_CPP", ""), "llama-server")
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", PORT, "-np", slots, "-c", 256 * slots, "--jinja"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt: str) -> str:
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": options.max_tokens}
        with opener.open(f"http://127.0.0.1:{PORT}/v1/chat/completions", json.dumps(body).encode()) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    opener.open(f"http://127.0.0.1:{PORT}/health").close()
                    break
                except OSError:
                    time.sleep(0.1)
            with ThreadPoolExecutor(slots) as pool:
                return list(pool.map(ask, prompts))
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL with a prompt in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--batches", type=int, nargs="+", default=[50, 200])
    parser.add_argument("--slots", type=int, nargs="+", default=[32])
    parser.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    lines = Path(options.data).read_text(encoding="utf-8").splitlines()[: options.prompts]
    prompts = [json.loads(line)["prompt"] for line in lines]
    if options.peer:
        run_transformers(options, prompts)
        return

    def answers_in(text: str) -> list[str]:
        return [json.loads(line)["prediction"] for line in text.splitlines()]

    results = {}
    for batch in options.batches:
        peer = weigh(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer", batch)
        results[f"transformers, batch {batch}"] = peer.seconds, answers_in(peer.stdout)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        model = Path(folder, "q8_0.gguf")
        shoestring("export", options.model, "--format=gguf", "--quant=q8_0", "--out", model)
        for slots in options.slots:
            start = time.perf_counter()
            answers = llama_server(options, model, prompts, slots)
            results[f"llama.cpp `Q8_0`, {slots} slots"] = time.perf_counter() - start, answers
        Path(folder, "prompts.jsonl").write_text("\n".join(lines), encoding="utf-8")
        ours = shoestring(
            "predict", options.model, Path(folder, "prompts.jsonl"), "--jsonl", f"--max-tokens={options.max_tokens}"
        )
        results["Shoestring"] = ours.seconds, answers_in(ours.stdout)

    from shoestring.data.hub import locate
    from shoestring.data.tokenizers.saved import model_tokenizer

    tokenizer = model_tokenizer(locate(options.model, weights=False))
    print(f"{options.model} on {cpu_name()}\n| Program | Seconds | Tokens written | Tokens/s |\n|---|---|---|---|")
    for name, (seconds, answers) in results.items():
        tokens = sum(map(len, tokenizer.encode_all(answers)))
        print(f"| {name} | {seconds:.1f} | {tokens:,} | {tokens / seconds:.0f} |")


if __name__ == "__main__":
    main()
