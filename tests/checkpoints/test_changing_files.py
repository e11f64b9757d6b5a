"""A source that is changed while it is read gives its old values or an error: never a signal, and never a mixture."""

import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors
from hypothesis import strategies as st
from safetensors.numpy import save, save_file

from bitlathe.checkpoints.open_file import OpenFile
from bitlathe.checkpoints.shards import Shards, read_header
from bitlathe.cli.export import _load
from bitlathe.errors import ModelError
from tests.support import small_models as small
from tests.support.arrays import normal
from tests.support.reading import assert_same_bits, opened, values
from tests.support.sampling import for_all

UP = f"{small.UP}.weight"


def quantised(settings, parts):
    def write(folder):
        tensors = {name: each for name, each in small.TENSORS.items() if name != UP}
        tensors |= {f"{small.UP}.{name}": part for name, part in parts.items()}
        description = {"config.json": small.CONFIG | {"quantization_config": settings}}
        return small.write_folder(folder, tensors, description) / "model.safetensors", (32, 32)

    return write


def gguf_file(folder):
    folder.mkdir()
    (folder / "m.gguf").write_bytes(small.gguf_header(small.GGUF_KEYS[0]) + small.GGUF_DATA)
    return folder / "m.gguf", (32, 32)


def saved_model(folder):
    shape = np.load(small.SAVED.with_name("saved_v1_expected.npz"))[UP].shape
    return shutil.copytree(small.SAVED, folder) / "model.safetensors", shape


SOURCES = {
    "plain": lambda folder: (small.write_folder(folder) / "model.safetensors", (32, 32)),
    "gguf": gguf_file,
    "saved": saved_model,
    **{f"{each[0]['quant_method']}-{n}": quantised(*each) for n, each in enumerate(small.QUANTISED)},
}


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(b"\1" * 64)


def rewrite_and_restore_times(path):
    """As `cp -p` does."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock has ticks.
        rewrite(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 0), rewrite, rewrite_and_restore_times])
@pytest.mark.parametrize("source", SOURCES)
def test_a_file_that_is_changed_in_place_gives_an_error(source, change, tmp_path):
    path, shape = SOURCES[source](tmp_path / "model")
    os.utime(path, (1, 1))
    stored = opened(path.parent).tensors.find(UP, shape)
    stored.read(0, shape[0])
    change(path)
    with pytest.raises(ModelError, match=f"{path.name} changed while it was being read"):
        stored.read(0, shape[0])


@pytest.mark.parametrize("source", SOURCES)
def test_a_file_that_is_replaced_keeps_its_values(source, tmp_path):
    path, shape = SOURCES[source](tmp_path / "model")
    expected, tensors = values(opened(path.parent).tensors.find(UP, shape)), opened(path.parent).tensors
    (tmp_path / "new").write_bytes(b"another")
    (tmp_path / "new").replace(path)
    assert_same_bits(values(tensors.find(UP, shape)), expected)


def test_an_array_that_is_rewritten_while_it_is_read_is_refused(tmp_path, monkeypatch):
    np.save(path := tmp_path / "values.npy", normal(8, 8))
    os.utime(path, (1, 1))
    np.testing.assert_array_equal(_load(str(path)), normal(8, 8))
    read = np.lib.format.read_array
    monkeypatch.setattr(np.lib.format, "read_array", lambda file: rewrite(path) or read(file))
    with pytest.raises(ModelError, match="changed while it was being read"):
        _load(str(path))


def test_a_matrix_that_is_read_by_columns_is_read_once_and_then_let_go(tmp_path, monkeypatch):
    save_file({"w": (matrix := normal(512, 512))}, tmp_path / "model.safetensors")
    columns, reads, read = Shards(tmp_path).get("w", None).column_reader(), [], OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda *arguments: reads.append(1) or read(*arguments))
    tracemalloc.start()
    try:
        for start in (100, 0, 500, 200, 400, 300):
            assert (columns(slice(start, start + 100)) == matrix.T[start : start + 100]).all()
        assert len(reads) == 1 and tracemalloc.get_traced_memory()[0] < matrix.nbytes / 4
    finally:
        tracemalloc.stop()


@for_all(
    dtype=st.sampled_from(["F32", "I32", "F16", "BF16", "BOOL", "F8_E4M3", "F4", "C64", "float", 4]),
    shape=st.sampled_from([[2, 3], [6], [12], [24], [48], [3], [], [-2, -3], [2.0, 3], [True, 6], 6]),
    offsets=st.sampled_from([[0, 24], [0, 24], [0, 24], [0, 12], [4, 28], [24, 0], [0], None]),
    length=st.sampled_from([28, 28, 27, 29]),
)
def test_a_header_is_accepted_exactly_if_the_formats_library_accepts_it(
    dtype, shape, offsets, length, tmp_path_factory
):
    whole = save({"a": normal(2, 3), "b": normal(1), "empty": normal(0, 2)})
    header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
    text = json.dumps(header | {"a": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    path = tmp_path_factory.getbasetemp() / "header.safetensors"
    path.write_bytes(content := len(text).to_bytes(8, "little") + text + bytes(range(length)))
    try:
        expected = {name: bytes(each["data"]) for name, each in safetensors.deserialize(content)}
    except safetensors.SafetensorError:
        with pytest.raises(ModelError, match="cut off or damaged"):
            read_header(OpenFile(path))
    else:
        assert {name: raw.data[:].tobytes() for name, raw in read_header(OpenFile(path))[1].items()} == expected
