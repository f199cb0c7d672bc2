import contextlib
import errno
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import assert_same_bits, tensors_in

from shoestring.runs.checkpoints import Checkpoints, Progress
from shoestring.store.checkpoint import save
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec, read_header

NAMES = ["aligned", "ragged", "vector"]
actions = st.tuples(st.sampled_from(["add", "expect", "delete", "move"]), st.sets(st.sampled_from(NAMES)))


def specs():
    return dict(zip(NAMES, map(Spec, NAMES, [(192, 2048), (130, 1501), (7,)]), strict=True))


@given(st.lists(actions, max_size=12), st.sampled_from([0, 600_000, 10**8]))
def test_the_store_behaves_like_a_dictionary_wherever_things_live(small_tiles, steps, window):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Store(Path(folder))) as store:
        known, expected = specs(), {}
        store.place(set(NAMES), window)
        for action, names in [("add", set(NAMES)), *steps]:
            if action == "move":
                store.place(names, window)
            elif action == "expect":
                store.expect((known[name], rows) for name in sorted(names) for rows in known[name].tiles)
            for spec in (known[name] for name in sorted(names)):
                if action == "delete":
                    store.delete(spec.name)
                    expected.pop(spec.name, None)
                elif action == "add":
                    change = torch.arange(spec.nbytes // 4.0).view(spec.shape)
                    for rows in spec.tiles:
                        tile = store.read(spec, rows) if spec.name in expected else store.blank(spec, rows).zero_()
                        store.write(spec, rows, tile.add_(change[rows.start : rows.stop]))
                    expected[spec.name] = expected.get(spec.name, 0) + change
        assert store.specs.keys() == expected.keys()
        for name, tensor in expected.items():
            assert torch.equal(torch.cat([store.read(known[name], rows) for rows in known[name].tiles]), tensor)
        store.disk.drain()
        assert len(os.listdir(folder)) <= 2 * len(NAMES)  # each tensor's file, and one to write its next version to


@pytest.mark.parametrize("links", [True, False])
def test_a_checkpoint_is_plain_safetensors_and_later_writes_leave_it_alone(tmp_path, monkeypatch, links):
    def no_links(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not links:
        monkeypatch.setattr(os, "link", no_links)
    store, checkpoints = Store(tmp_path / "scratch"), Checkpoints(tmp_path / "checkpoints")
    store.place({"aligned"}, 10**8)
    tensors = {name: torch.randn(spec.shape) for name, spec in specs().items()}
    for name, tensor in tensors.items():
        store.put(name, tensor.clone())
    save(store, store.read, {"weights": list(specs().values())}, checkpoints, Progress(step=3))
    assert (checkpoints.path(3) / "weights-aligned.safetensors").stat().st_nlink == 1 + links
    for name, tensor in 3 * list(tensors.items()):
        store.put(name, tensor + 1)
    store.disk.drain()
    with checkpoints.reading() as checkpoint:
        assert_same_bits(tensors_in(checkpoint.path), tensors)


def test_files_from_the_safetensors_library_are_read_and_left_in_place(tmp_path):
    tensors = {name: torch.randn(spec.shape) for name, spec in specs().items()}
    save_file(tensors, tmp_path / "theirs.safetensors")
    store = Store()
    for stored in read_header(tmp_path / "theirs.safetensors"):
        store.adopt(stored.spec, stored.read)
    store.place({"ragged"}, 0)
    assert_same_bits({name: store.take(name) for name in NAMES}, tensors)
    assert_same_bits(tensors_in(tmp_path), tensors)
