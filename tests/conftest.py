import gc
import os
import tempfile

import hypothesis
import pytest

import shoestring
from shoestring import cli
from shoestring.kernels import library
from shoestring.store import tensor_files

pytest.register_assert_rewrite("support")
from support import TINY, prose, slowly, use_kernel  # noqa: E402

os.environ.setdefault("HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
_USER_CACHE = tempfile.TemporaryDirectory()  # packed bases go there
os.environ["XDG_CACHE_HOME"] = _USER_CACHE.name
os.environ["SHOESTRING_DEVICE"] = "cpu"  # the tests marked `gpu` ask for one
hypothesis.settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def hide_libraries_from_the_collector():
    """Every finished run collects garbage, which would search all of torch and transformers each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def forget_a_forced_kernel():
    yield
    library.kernel.cache_clear()


@pytest.fixture(params=library.available())
def kernel(request, monkeypatch):
    """Each instruction set that this CPU has, and the PyTorch references."""
    use_kernel(monkeypatch, request.param)
    return request.param


@pytest.fixture(params=[library.available()[0], *slowly(*library.available()[1:])])
def fastest_kernel(request, monkeypatch):
    """For costly tests of whole steps. The other kernels follow in `make test-slow`."""
    use_kernel(monkeypatch, request.param)


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 64 rows, so that small tensors have several."""
    monkeypatch.setattr(tensor_files, "TILE_BYTES", 1024)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "prose.txt"
    path.write_text(prose(40_000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(text_file, tmp_path_factory):
    """A finished run that has learned the grammar. Tests only read it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    shoestring.train(text_file, out=out, **TINY | {"vocab": 512, "batch": 8}, steps=120, lr=0.01, save_every=50)
    return out


@pytest.fixture
def command(capsys):
    """Run the command line in this process, and return its exit code, stdout and stderr."""

    def run(*arguments):
        code = cli.run([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
