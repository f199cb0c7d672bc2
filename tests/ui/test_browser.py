"""All five steps in Chromium, on tiny models, as a user takes them."""

import csv
import http.server
import json
import re
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import gguf
import pytest
from playwright.sync_api import expect
from support.published import FAQ, asking, publish, write_faq
from support.writer_server import writer_server

import shoestring
from shoestring.runs.folder import RunFolder
from shoestring.synth.stored import read_generated
from shoestring.ui.budget import PAGE_MB

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)><b>{{ 7*7 }}</b>"
JARGON = re.compile(r"\b(rank|epochs?|lora|learning rate|checkpoint|optimizer|batch|loss)\b", re.IGNORECASE)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("base"))
    return folder


def press(page, name):
    """By keyboard."""
    page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).first.press("Enter")


def see(page, text):
    """Wait for it. The page must then be in plain words, keep text as text, and fit a narrow window."""
    expect(page.get_by_text(text).filter(visible=True).first).to_be_visible()
    assert not JARGON.findall(page.inner_text("body"))
    assert not page.locator("main img, main b").count()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1200, "height": 700})


def downloaded(page, name, folder):
    with page.expect_download() as download:
        press(page, name)
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def choose_model(page, model, **advanced):
    press(page, "Next: choose a model")
    page.get_by_label("Another model").check()
    page.get_by_label("Its name, or the path").fill(str(model))
    page.get_by_text("Advanced settings").press("Enter")
    for name, value in advanced.items():
        field = page.locator(f"[name={name}]")
        if not field.is_visible():
            field.locator("xpath=ancestor::details[1]/summary").press("Enter")
        field.fill(str(value))
    page.get_by_text("Advanced settings").press("Enter")


def train(page):
    press(page, "Start training")
    finish(page)


def finish(page):
    see(page, re.compile("Your model is ready|Training failed"))
    assert page.locator("h2").first.inner_text() == "Your model is ready", page.text_content("#log")
    press(page, "Next: see the results")


def export_gguf(page, folder):
    press(page, "Next: take it away")
    press(page, "Prepare the file")
    see(page, "ollama create")
    return downloaded(page, re.compile(r"Download .*\.gguf"), folder)


def test_a_faq_becomes_a_gguf_file(page, server, base, tmp_path):
    table = FAQ | {f"What is {MARKUP}?": MARKUP}
    page.goto(server.address)
    see(page, "Drop your files here")
    page.set_input_files("#files", write_faq(tmp_path / "faq.csv", table | {"And this?": ""}))
    see(page, "5 examples, and 1 left out")
    assert page.locator("#rows mark").all_inner_texts() == [*table.values()]

    choose_model(page, base, epochs=8, lr="quick")
    see(page, "An advanced setting cannot be used")
    page.reload()
    expect(page.locator("#lr-error")).to_contain_text("--lr cannot be 'quick'")
    page.fill("[name=lr]", "0.01")
    page.get_by_text("Advanced settings").press("Enter")
    expect(page.locator("#model-other-estimate")).to_contain_text(re.compile(r"Already here\s*Memory\s*\d+ MB"))
    train(page)
    run = server.runs / "faq"
    assert {name: RunFolder(run).record().recipe[name] for name in ("lr", "lora")} == {"lr": 0.01, "lora": 16}
    see(page, "wrong first")
    answers = json.loads((run / "comparison.json").read_text())["answers"]
    verdicts = page.locator(".answers .badge:first-child").all_inner_texts()
    assert verdicts == sorted(("right" if answer["is_right"] else "wrong" for answer in answers), reverse=True)[:20]

    press(page, "Chat")
    page.get_by_label("Your question").fill(MARKUP)
    page.reload()
    page.get_by_label("Your question").press("Enter")
    expect(page.locator("#turns")).to_have_attribute("aria-busy", "false")
    page.reload()
    see(page, MARKUP)
    tuned, untuned = page.locator("#turns .reply .text").all_text_contents()
    with shoestring.load(run) as model:
        assert tuned == model.chat(asking(MARKUP), temperature=0, max_tokens=256).strip() != untuned

    press(page, "Correct this answer")
    page.get_by_label("The right answer").fill("A picture.")
    press(page, "Add it")
    press(page, "Train again")
    finish(page)
    taught = read_generated(RunFolder(server.runs / "faq-2")).table
    assert dict(taught) == table | {MARKUP: "A picture."}

    press(page, "Answer a file")
    (questions := tmp_path / "new.csv").write_text("id,Frage\n007,Who paints the moon?\n")
    page.set_input_files("#files", questions)
    page.get_by_label("The column that the model should read").fill("Frage")
    press(page, "Try again")
    with downloaded(page, "Download the answers", tmp_path).open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["id"], row["Frage"], bool(row["prediction"])) == ("007", "Who paints the moon?", True)

    exported = export_gguf(page, tmp_path)
    assert gguf.GGUFReader(exported).get_field("general.architecture").contents() == "llama"
    assert f"FROM ./{exported.name}" in downloaded(page, "Download Modelfile", tmp_path).read_text()
    assert f"llama-cli -m {exported.name}" in page.inner_text("#gguf")

    press(page, "Shoestring")
    for name in ("faq", "faq-2"):
        page.get_by_label(f"Compare {name}", exact=True).check()
    press(page, "Compare the ticked ones")
    see(page, "How wrong each was")
    assert page.locator(".chart").first.locator("polyline").count() == 2
    page.go_back()
    see(page, "Your models")
    peak_kb = int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    assert 1024 * peak_kb < PAGE_MB * 10**6


def test_labelled_texts_become_a_classifier_for_python(page, server, encoder, tmp_path):
    things = {"animal": ("The cat", "A dog"), MARKUP: ("My aunt", "The old captain")}
    rows = {f"{who} sees {number}": label for label, each in things.items() for who in each for number in range(30)}
    page.goto(server.address)
    page.set_input_files("#files", write_faq(tmp_path / "things.csv", rows, ("Satz", "Art")))
    see(page, "cannot tell which column")
    page.get_by_label("The model should learn to").select_option("classify")
    page.get_by_label("Texts are in the column").select_option("Satz")
    page.get_by_label("Categories are in the column").select_option("Art")
    see(page, f"{MARKUP} · 60")
    choose_model(page, encoder, lr=0.003, epochs=6)
    train(page)
    see(page, "examples that it never saw")

    press(page, "Try it")
    page.get_by_label("Text", exact=True).fill("My aunt sees 77")
    page.get_by_label("Text", exact=True).press("Control+Enter")
    expect(page.locator(".result strong")).to_have_text(MARKUP)
    press(page, "Correct this answer")
    page.get_by_label("The right category").select_option("animal")
    press(page, "Add it")
    press(page, "Train again")
    finish(page)
    revised = server.runs / "_data/things-2/files"
    taught, tested = (
        {row["text"]: row["label"] for row in map(json.loads, (revised / name).read_text().splitlines())}
        for name in ("train.jsonl", "validation.jsonl")
    )
    assert taught | tested == rows | {"My aunt sees 77": "animal"}
    assert ("My aunt sees 77" in taught, taught.keys() & tested.keys()) == (True, set())

    press(page, "Next: take it away")
    press(page, "Prepare the folder")
    zipfile.ZipFile(downloaded(page, "Download things-2.zip", tmp_path)).extractall(tmp_path)
    program = page.locator("#hf pre").first.inner_text().replace("Your text", "The cat sees 3")
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "'label': 'animal'" in printed.stdout


def test_a_document_becomes_pairs_that_are_edited_and_taught(page, server, base, tmp_path):
    facts = [
        "The ferry leaves Quay Road at seven.",
        "Odile Marsh runs the village bakery.",
        "The museum shuts on Mondays.",
    ]
    (document := tmp_path / "handbook.txt").write_text(" ".join(facts))
    page.goto(server.address)
    page.set_input_files("#files", document)
    see(page, "These are documents")
    press(page, "Next: write questions")
    page.get_by_label("Another model").check()
    press(page, "Write them")
    see(page, "No model is named")
    with writer_server() as writer:
        page.get_by_label("Its name, or its file").fill("careful")
        page.get_by_label("Its server").fill(writer.url)
        press(page, "Write them")
        see(page, "Check the questions and answers")
    assert page.locator(".group mark").all_inner_texts() == facts

    press(page, "Edit")
    page.locator(":popover-open [name=prompt]").fill(f"{MARKUP}?")
    page.locator(":popover-open [name=completion]").fill("It leaves at eight.")
    press(page, "Save")
    see(page, "It leaves at eight.")
    page.locator(".group").last.get_by_role("button", name="Delete all").press("Enter")
    press(page, "Keep")
    assert page.locator(".group").count() == 3
    page.locator(".group").last.get_by_role("button", name="Delete all").press("Enter")
    press(page, "Yes, delete")
    expect(page.locator(".group")).to_have_count(2)

    choose_model(page, base, epochs=4)
    train(page)
    taught = dict(read_generated(RunFolder(server.runs / "handbook")).table)
    assert (taught[f"{MARKUP}?"], set(taught.values())) == ("It leaves at eight.", {"It leaves at eight.", facts[1]})
    see(page, "wrong first")
    assert gguf.GGUFReader(export_gguf(page, tmp_path)).tensors


def logged_steps(run):
    return [row["step"] for row in RunFolder(run).metrics.rows() if "loss" in row]


def wait_for_step(run, step):
    end = time.monotonic() + 300
    while len(logged_steps(run)) < step:
        assert time.monotonic() < end
        time.sleep(0.02)


def test_a_run_outlives_the_server_and_continues_after_a_kill(page, server, base, tmp_path):
    page.goto(server.address)
    page.set_input_files("#files", write_faq(tmp_path / "faq.csv"))
    choose_model(page, base, steps=10**6, augment=0, replay=0, save_every=20, eval_every=0)
    press(page, "Start training")
    first = server.runs / "faq"
    wait_for_step(first, 30)
    server.kill()
    wait_for_step(first, len(logged_steps(first)) + 30)
    see(page, "Shoestring does not answer")
    (trainer,) = server.jobs()
    trainer.kill()
    trainer.wait()
    saved = max(RunFolder(first).checkpoints.steps())

    server.start()
    page.goto(server.address)
    see(page, "Interrupted")
    page.get_by_role("button", name="Continue faq").click()
    see(page, "Time left")
    wait_for_step(first, saved + 40)
    expect(page.locator("#log")).to_contain_text(f"Going on from step {saved}.")

    page.get_by_role("link", name="Data").click()
    choose_model(page, base, steps=3, augment=0, replay=0)
    press(page, "Start training")
    see(page, "Waiting for faq")
    second = page.url
    page.goto(f"{server.address}runs/faq/train")
    assert not (server.runs / "faq-2").exists()
    press(page, "Stop")
    see(page, "It can go on from where it was")
    steps = logged_steps(first)
    assert steps == list(range(1, max(RunFolder(first).checkpoints.steps()) + 1))
    page.goto(second)
    finish(page)


def test_a_wrong_token_another_site_and_a_large_upload_are_refused(page, server, tmp_path):
    assert page.goto(server.address[:-2] + "x/").status == 403
    see(page, "lacks the right token")

    class OtherSite(http.server.BaseHTTPRequestHandler):
        """Even one that has learned the token."""

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<form method="post" action="{server.address}example"><button>Go</button>'.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        press(page, "Go")
        see(page, "Another site may not use this page")
        site.shutdown()

    page.goto(server.address)
    with (large := tmp_path / "large.csv").open("wb") as file:
        file.truncate(500_000_001)
    page.set_input_files("#files", large)
    see(page, "more than the 500 MB")
    assert not (server.runs / "_data").exists()
    press(page, "Try the example")
    see(page, "40 examples")
