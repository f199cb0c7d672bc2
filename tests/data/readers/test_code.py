"""The code tokenizer, source trees, and synthetic programs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, scan

import shoestring
from shoestring.data.readers.programs import program
from shoestring.data.readers.sources import find_sources
from shoestring.data.tokenizers.tokenizer import CODE_RULE, train_bpe

CODE = st.lists(st.sampled_from([*" \t\n\r_.(=é\u0301\x00\u2028", "  ", "Ab", "HTTP", "12", "<|endoftext|>"])).map(
    "".join
)


@pytest.fixture(scope="module")
def tokenizer():
    found = scan("synthetic://code")
    return train_bpe(found.pieces(), found.characters, 600, "code")


@given(st.lists(st.text() | CODE, max_size=9).map("".join))
def test_any_text_comes_back_exactly(tokenizer, text):
    assert tokenizer.decode(ids := tokenizer.encode(text)) == text
    assert tokenizer.end_id not in ids


def test_it_cuts_at_indentation_operators_and_the_parts_of_names(tokenizer):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(CODE_RULE), "isolated")
    words = [word for word, _ in split.pre_tokenize_str("if self.parseHTTPLine(max_len) >= 1024:\n\n        x  = 1")]
    assert "|".join(words) == "if| self|.parse|HTTP|Line|(max|_len|)| >=| 102|4|:|\n\n        |x| | =| 1"
    assert len(tokenizer.encode("\n        ")) == len(tokenizer.encode(" +=")) == 1


@given(st.integers(0, 10**9))
def test_python_compiles_and_runs(seed):
    exec(compile(text := program("python", seed), "program", "exec"), names := {})
    first = next(value for name, value in names.items() if name != "__builtins__")
    assert isinstance(first(*range(first.__code__.co_argcount)), int)
    assert text == program("python", seed) != program("python", seed + 1)


@pytest.mark.parametrize(
    ("language", "checker"), [("c", "cc -std=c99 -pedantic-errors -fsyntax-only"), ("javascript", "node --check")]
)
def test_other_languages_pass_their_compilers(tmp_path, language, checker):
    if not shutil.which(checker.split()[0]):
        pytest.skip(f"needs {checker}")
    for seed in range(8):
        (path := tmp_path / f"a.{'c' if language == 'c' else 'js'}").write_text(program(language, seed))
        subprocess.run([*checker.split(), path], check=True)


def test_synthetic_code_trains_and_resumes(command, tmp_path):
    shoestring.train("synthetic://python/3", out=tmp_path / "run", **TINY, tokenizer="code", steps=2, stop_at=1)
    assert shoestring.resume(tmp_path / "run").step == 2
    assert command("export", tmp_path / "run", "--format", "gguf", "--out", tmp_path / "a.gguf")[0] == 2
    assert "there is no synthetic://rust" in command("data", "synthetic://rust")[2]


def test_a_source_tree_loses_what_git_ignores_and_binaries_and_copies(command, tmp_path):
    files = {
        ".gitignore": "# built\nbuild/\n*.log\n!keep.log\n/top.py\n[\n",
        "lib/.gitignore": "gen_*\n!old.log\n",
        **{name: f"# {name}\n" for name in ["a.py", "top.py", "x.log", "keep.log", "build/b.py", "gen_1.py"]},
        **{f"lib/{name}": f"# lib {name}\n" for name in ["top.py", "gen_1.py", "old.log", "build"]},
        "lib/copy.py": "# a.py\n",
        "lib/a.so": "\x7fELF\0\0\0\1" * 9,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = {Path(path).relative_to(tmp_path).as_posix() for path in find_sources([str(tmp_path)])[0].paths}
    if shutil.which("git"):
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
        listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-per-directory=.gitignore"], cwd=tmp_path)
        assert found == {name for name in listed.decode().split() if ".git" not in name}
    skipped = json.loads(command("data", tmp_path, "--json")[1])["skipped"]
    assert (skipped.pop("ignored by .gitignore"), skipped.pop("a copy of another file")) == (4, 1)
    assert [count for reason, count in skipped.items() if reason != "hidden"] == [1]
    (tmp_path / "build/.gitignore").write_text("*\n")
    assert scan(tmp_path / "build").characters == len(files["build/b.py"])
