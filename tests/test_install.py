"""Fresh installs, each running the main job from another folder. They borrow this environment's dependencies."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from support import TINY, flags

from shoestring.kernels import library

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX paths")]
ROOT = Path(__file__).parent.parent
NO_COMPILER = {"CXX": "/no/such/compiler", "CC": "/no/such/compiler"}


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


def install_and_train(requirement, text_file, folder, environment=None):
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, env=environment)
    (site,) = folder.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in run(python, "-c", "import shoestring; print(shoestring.__file__)", cwd=folder).stdout
    program = folder / "env/bin/shoestring"
    trained = run(program, "train", text_file, "--out", "run", "--ternary", "--steps", 5, *flags(TINY), cwd=folder)
    assert run(program, "generate", "run", "--prompt", "The", cwd=folder).stdout.startswith("The")
    return json.loads((folder / "run/run.json").read_text())["kernel"], trained.stderr


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source archive."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def test_a_wheel_needs_no_compiler(wheel, text_file, tmp_path):
    assert install_and_train(wheel, text_file, tmp_path, os.environ | NO_COMPILER)[0] == library.available()[0]


def test_uv_installs_the_wheel_as_a_tool_that_fine_tunes(wheel, tmp_path):
    """With no program on the PATH. Only torch is borrowed."""
    (tmp_path / "borrowed.txt").write_text("torch")
    places = {"UV_TOOL_DIR": tmp_path / "tools", "UV_TOOL_BIN_DIR": tmp_path / "bin", "PATH": tmp_path / "bin"}
    environment = os.environ | NO_COMPILER | {name: str(path) for name, path in places.items()} | {"PYTHONPATH": ""}
    options = {"cwd": tmp_path, "env": environment}
    install = [sys.executable, "-m", "uv", "tool", "install", "--python", sys.executable]
    run(*install, "--excludes", "borrowed.txt", wheel, **options)
    (site,) = tmp_path.glob("tools/shoestring/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "a.csv").write_text("question,answer\nWhy?,So.\n")
    tuning = flags({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": 4, "steps": 1, "eval_every": 0})
    run("shoestring", "train", "a.csv", *tuning, "--out", "run", **options)
    assert json.loads((tmp_path / "run/run.json").read_text())["kernel"] == library.available()[0]


def test_pip_install_from_git(repository, text_file, tmp_path):
    assert install_and_train(f"git+file://{repository}", text_file, tmp_path)[0] == library.available()[0]


def test_without_a_compiler_it_installs_and_says_so_once(repository, text_file, tmp_path):
    kernel, said = install_and_train(repository, text_file, tmp_path, os.environ | NO_COMPILER)
    assert kernel == "torch"
    assert said.count("slower PyTorch kernels") == 1


def test_the_oldest_dependencies_that_we_allow(tmp_path):
    """All but torch, which would take gigabytes, and transformers, which our own families do without."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = project["dependencies"]
    oldest = [each.replace(">=", "==") for each in required if not each.startswith(("torch", "transformers"))]
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path / "old", *oldest)
    path = os.pathsep.join(filter(None, [str(tmp_path / "old"), os.environ.get("PYTHONPATH")]))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}}
    assert "old" in run(sys.executable, "-c", "import huggingface_hub as hub; print(hub.__file__)", **options).stdout
    (tmp_path / "a.csv").write_text("question,answer\nWhy?,So.\n")
    tuning = flags({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": 4, "steps": 1, "eval_every": 0})
    command = [sys.executable, "-m", "shoestring"]
    run(*command, "train", "a.csv", *tuning, "--out", "run", **options)
    run(*command, "export", "run", "--format", "gguf", "--out", "a.gguf", **options)
    assert run(*command, "chat", "a.gguf", "--prompt", "Hello", "--max-tokens", 3, **options).stdout.strip()
