"""The Modelfile; and exports behind a real Ollama and a real llama-server."""

import importlib.util
import json
import re
import shlex
from pathlib import Path

import pytest
import tokenizers
from support import TINY, servers
from support.adapters import publish_embedding_model
from support.published import AS_WRITTEN, FAQ, asking, publish, write_faq

import shoestring
from shoestring.data.chat.adapting import adapt_template
from shoestring.data.chat.template import Chat
from shoestring.data.tokenizers.tokenizer import END, Tokenizer, bytes_tokenizer
from shoestring.export.gguf.ollama import modelfile

SYSTEM = 'You are "Quill". Say {{ .Prompt }}.'
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
SCHEMA = {
    "type": "object",
    "properties": {"team": {"enum": ["billing", "repairs"]}, "urgent": {"type": "boolean"}},
    "required": ["team", "urgent"],
    "additionalProperties": False,
}


def tuned_tokenizer(name, system, **config):
    template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    backend = tokenizers.Tokenizer.from_str(bytes_tokenizer().json)
    backend.add_special_tokens(sorted(set(re.findall(r"<\|[^\s<>'\"]+>|<\w+\|>|<\w+_of_turn>", template))))
    tokenizer = Tokenizer(backend, END, {"chat_template": template, "bos_token": "", "eos_token": END, **config})
    adapt_template(tokenizer, has_reasoning=False, is_head_frozen=False)
    tokenizer.config = Chat(tokenizer, system).saved_config()
    return tokenizer


def test_the_modelfile_has_template_system_prompt_and_stops():
    text = modelfile("./a.gguf", tuned_tokenizer("smollm2", "Say {{ .Prompt }}."), 100)
    assert text.startswith('FROM ./a.gguf\nTEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n')
    assert '{{ else }}{{ "<|im_start|>system\\U0000000aSay {{ .Prompt }}.<|im_end|>' in text
    assert '\nSYSTEM """Say {{ .Prompt }}."""\n' in text
    assert '\nPARAMETER stop "<|im_end|>"\n' in text


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"do_sample": False}, {"temperature": 0, "repeat_penalty": 1}),
        # What a generation_config.json leaves out is transformers' default, and not Ollama's.
        (
            {"do_sample": True, "top_p": 0.8},
            {"temperature": 1, "top_k": 50, "repeat_penalty": 1, "top_p": 0.8, "min_p": 0},
        ),
    ],
)
def test_the_modelfile_leaves_no_sampling_to_ollamas_defaults(sampling, expected):
    text = modelfile("./a.gguf", tuned_tokenizer("smollm2", None, sampling=sampling), 100)
    found = {name: float(value) for name, value in re.findall(r"^PARAMETER (\w+) ([\d.]+)$", text, re.MULTILINE)}
    assert found == expected | {"num_ctx": 100}


def test_a_ternary_type_gets_no_modelfile_but_a_command_for_another_type(text_file, tmp_path, command):
    settings = TINY | {"width": 256, "layers": 1, "ff": 256, "ternary": True, "steps": 1, "eval_every": 0}
    run = shoestring.train(text_file, out=tmp_path / "run", **settings).out
    exported = shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf", check=False)
    assert (exported.quant, exported.modelfile, list(tmp_path.glob("*Modelfile"))) == ("tq2_0", None, [])
    code, wrote, said = command(*shlex.split(exported.usage[-1].split(": ")[1])[1:], "--no-check")
    assert (code, "q8_0" in wrote, "ollama create" in said) == (0, True, True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama")


@pytest.fixture(scope="module")
def ollama(home):
    with servers.ollama(home) as server:
        yield server


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A run on a GGUF base, merged. Only what the run adds has the system prompt and greedy decoding."""
    folder = tmp_path_factory.mktemp("exported")
    publish(folder / "base")
    base = shoestring.export_model(folder / "base", format="gguf", quant="q8_0", out=folder / "base.gguf").path
    settings = AS_WRITTEN | {"lora": 16, "steps": 120, "batch": 4, "lr": 0.02, "eval_every": 0, "compare": False}
    faq = write_faq(folder / "faq.csv")
    run = shoestring.train(faq, model=base, val=faq, system=SYSTEM, out=folder / "run", **settings).out
    return shoestring.export_model(run, format="gguf", quant="f16", out=folder / "My FAQ.gguf")


def chat(ollama, model, messages, **more):
    return ollama.post("/api/chat", model=model, messages=messages, stream=False, options={"num_thread": 1}, **more)


def rendered(ollama, model, messages):
    return chat(ollama, model, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.mark.slow
def test_ollama_imports_an_export_and_answers_with_the_runs_system_prompt(ollama, home, exported, monkeypatch):
    (line,) = (line for line in exported.usage if line.startswith("With Ollama:"))
    with exported.modelfile.open("a") as file:  # Ollama's threads spin, which takes minutes on a busy machine
        file.write("PARAMETER num_thread 1\n")
    question, answer = next(iter(FAQ.items()))
    assert ollama.shell(line.partition(":")[2], stdin=question).strip() == answer
    assert rendered(ollama, "my-faq", asking(question)).startswith(f"<|im_start|>system\n{SYSTEM}<|")
    for question, answer in FAQ.items():
        assert chat(ollama, "my-faq", asking(question))["message"]["content"] == answer
    assert follows_the_schema(chat(ollama, "my-faq", asking("My tap leaks."), format=SCHEMA)["message"]["content"])
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "models"))
    with shoestring.load("my-faq") as from_its_store:
        assert from_its_store.chat(asking(question)) == answer


@pytest.mark.slow
@pytest.mark.parametrize("system", [None, "Be brief.", 'Say "hi"', 'Two\r\n\tlines, """ and {{ .Prompt }} \\ é'])
@pytest.mark.parametrize(
    "name",
    ["smollm2", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "gemma3", "gemma4", "phi3", "phi4_mini", "lfm2"],
)
def test_ollama_renders_the_prompts_that_the_run_was_taught(ollama, exported, name, system):
    tokenizer = tuned_tokenizer(name, system)
    path = exported.path.with_name("rendering.Modelfile")
    path.write_text(modelfile(f"./{exported.path.name}", tokenizer, 2048), encoding="utf-8")
    ollama.shell(f"ollama create rendering -f {shlex.quote(str(path))}")
    longer = [*asking("Why?"), {"role": "assistant", "content": "Because."}, *asking("Sure?")]
    for messages in (asking("Why?"), longer, [{"role": "system", "content": "Shout."}, *longer]):
        assert rendered(ollama, "rendering", messages) == Chat(tokenizer).render(messages, asking=True)


@pytest.mark.slow
def test_the_commands_for_an_embedding_model_serve_its_vectors(ollama, tmp_path):
    from sentence_transformers import SentenceTransformer

    publish_embedding_model(tmp_path / "base", prompts={"query": "query: "})
    exported = shoestring.export_model(tmp_path / "base", format="gguf", quant="f32", out=tmp_path / "search.gguf")
    with_llama_cpp, with_ollama = (line.partition(":")[2] for line in exported.usage[:2])
    assert exported.usage[-1].startswith("Put 'query: ' before each query")
    expected = SentenceTransformer(str(tmp_path / "base")).encode("The cat sees.", normalize_embeddings=True)
    with exported.modelfile.open("a") as file:
        file.write("PARAMETER num_thread 1\n")
    ollama.shell(with_ollama)
    with servers.llama_server(exported.path, *shlex.split(with_llama_cpp)[3:]) as llama_cpp:
        for server in (ollama, llama_cpp):
            found = server.post("/v1/embeddings", model="search", input="The cat sees.")["data"][0]["embedding"]
            assert found == pytest.approx(expected, abs=2e-3)


def follows_the_schema(text):
    found = json.loads(text)
    return found.keys() == {"team", "urgent"} and found["team"] in ("billing", "repairs") and found["urgent"] in (0, 1)


@pytest.mark.slow
def test_llama_server_answers_with_no_flags_and_keeps_to_a_schema(exported):
    with servers.llama_server(exported.path) as server:

        def reply(question, **more):
            found = server.post("/v1/chat/completions", messages=asking(question), max_tokens=200, **more)
            return found["choices"][0]["message"]["content"]

        assert {question: reply(question) for question in FAQ} == FAQ
        response_format = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}}
        assert follows_the_schema(reply("My tap leaks.", response_format=response_format))
