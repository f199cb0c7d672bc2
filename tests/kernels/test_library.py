import logging
import platform
import shutil
from pathlib import Path

import pytest
import torch
from support import use_kernel

from shoestring import InputError
from shoestring.kernels import buffers, library, rows
from shoestring.kernels.mixers import attention
from shoestring.kernels.optimizer import update
from shoestring.kernels.products import blocked, ternary
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.planning.execution import computing


@pytest.mark.skipif(platform.system() != "Linux" or platform.machine() != "x86_64", reason="reads /proc/cpuinfo")
def test_the_native_kernels_are_there_for_what_the_cpu_has():
    features = Path("/proc/cpuinfo").read_text().split()
    assert ("avx2" in library.available()) == ("avx2" in features)
    assert ("avx512" in library.available()) == ("avx512bw" in features)
    assert ("avx512vnni" in library.available()) == ("avx512_vnni" in features)
    assert ("avxvnni" in library.available()) == ("avx_vnni" in features)


@pytest.mark.parametrize("name", library.available()[:-1])
def test_the_number_of_threads_changes_no_bit(name, monkeypatch):
    use_kernel(monkeypatch, name)
    chance = torch.Generator().manual_seed(0)
    x, dy, w = (torch.randn(shape, generator=chance) for shape in ((600, 192), (600, 64), (700, 192)))
    heads = (torch.arange(150).repeat(4), attention.rotation_table(150, torch.ones(8)), attention.Heads(4, 4, 16))

    def results(threads):
        with computing(threads):
            codes, dw, q = (
                torch.empty(700, 192, dtype=torch.int8),
                torch.empty(192, 192),
                ternary.quantize(x, floor=1e-5),
            )
            ternary.ternarize(w, ternary.absolute_sum(w) / w.numel(), codes)
            ternary.weight_gradient(x, q, dw, accumulate=False)
            blocked.multiply(w, blocked.pack(blocked.INT8, x.T), in_bytes := torch.empty(700, 600))
            return [
                in_bytes,
                ternary.product(q, ternary.pack(codes)),
                dw,
                update.orthogonalise(w.clone(), ARITHMETICS["int"]),
                attention.attention_backward(x, *heads, dy),
                *rows.rms_norm_backward(x, w[0], 1e-5, x.flip(0), None),
                torch.tensor(update.square_sum(w), dtype=torch.float64),
            ]

    assert all(map(torch.equal, results(1), results(3)))


def test_a_kernel_that_cannot_run_here_is_refused(monkeypatch):
    use_kernel(monkeypatch, "sse1")
    with pytest.raises(InputError, match=r"choose from.*torch"):
        library.kernel()


def test_the_twin_is_announced_once(monkeypatch, caplog):
    use_kernel(monkeypatch, "torch")
    library._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        library.announce_reference()
        library.announce_reference()
    assert caplog.text.count("slower PyTorch kernels") == 1


def test_the_pool_reuses_only_dead_blocks_and_returns_what_passes_its_limit():
    pool = buffers.Pool()
    pool.set_limit(3 * 2**20)
    view = torch.from_numpy(pool.take(2**20))[5:]
    address = view.data_ptr() - 5
    assert pool.take(2**20).ctypes.data != address
    del view
    assert address in {array.ctypes.data for array in [pool.take(2**20), pool.take(2**20)]}
    assert pool.mapped == 2 * 2**20
    pool.take(3 * 2**20)
    assert pool.mapped == 3 * 2**20
    pool.set_limit(0)
    assert pool.mapped == 0


def test_a_library_built_from_other_sources_is_refused_with_the_command(tmp_path, monkeypatch):
    load = library._library.__wrapped__
    sources = shutil.copytree(Path(__file__).parents[2] / "csrc", tmp_path / "csrc")
    monkeypatch.setattr(library, "_CHECKOUT", tmp_path)
    for path in sources.iterdir():  # as git checks them out on Windows
        path.write_bytes(path.read_bytes().replace(b"\r", b"").replace(b"\n", b"\r\n"))
    assert load().shoestring_use_openmp
    (sources / "rows.h").write_text("// changed")
    with pytest.raises(InputError, match=r"built from other sources.*\n.*pip install --editable"):
        load()
    shutil.rmtree(sources)  # as in a wheel
    assert load().shoestring_use_openmp
