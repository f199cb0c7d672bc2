"""A real `shoestring ui`, and a real Chromium on it."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
import transformers
from support.published import byte_level_tokenizer

PATIENCE_MS = 180_000  # for a process that imports torch on a busy machine


class Server:
    def __init__(self, folder):
        self.runs = folder / "runs"
        # No model is in this cache, and none is fetched: the plans of the suggested ones fail at once.
        places = {"HF_HOME": str(folder / "hub"), "OLLAMA_MODELS": str(folder / "ollama")}
        self._environment = os.environ | places | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

    def start(self):
        command = [sys.executable, "-m", "shoestring", "ui", "--runs", self.runs, "--port", "0", "--no-browser"]
        self.process = subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE, text=True)
        self.address = self.process.stdout.readline().strip()

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def jobs(self):
        """The processes that the page has started for this folder."""
        processes = psutil.process_iter(["cmdline"])
        prefix = f"{self.runs}{os.sep}"
        return [
            process
            for process in processes
            if "shoestring.ui.workers.job" in (words := process.info["cmdline"] or ()) and words[-1].startswith(prefix)
        ]


@pytest.fixture
def server(tmp_path):
    started = Server(tmp_path.resolve())
    started.start()
    yield started
    started.kill()
    for job in started.jobs():
        with contextlib.suppress(psutil.NoSuchProcess):
            job.kill()


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=352, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("encoder"))
    (tokenizer := byte_level_tokenizer(None)).add_special_tokens({"cls_token": "[CLS]", "mask_token": "[MASK]"})
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium")
    assert program, "the tests of the page need chromium on the PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """It fails the test if a script fails or breaks the page's policy, or if anything is asked of another host."""
    context = browser.new_context(reduced_motion="reduce")
    context.set_default_timeout(PATIENCE_MS)
    opened = context.new_page()
    faults = []
    opened.on("pageerror", faults.append)
    opened.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    opened.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    opened.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield opened
    context.close()
    assert not faults
