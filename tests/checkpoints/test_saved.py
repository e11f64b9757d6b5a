"""Bitlathe's own format: what is saved comes back, is laid out as documented, and replaces nothing else."""

import ctypes
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.checkpoints.bits import pack, unpack
from bitlathe.checkpoints.saved import check_destination, save_checkpoint
from bitlathe.checkpoints.stored import Stored
from bitlathe.cli.commands import app
from bitlathe.errors import FormatError, ModelError
from bitlathe.formats.declaration import from_json, to_json
from bitlathe.formats.elements import Float, Int, Table
from bitlathe.formats.format import BF16, BUILT_IN, F16, Format
from bitlathe.formats.names import weight_format
from bitlathe.progress import silent
from bitlathe.quantisers.encoder import encode
from bitlathe.report.quality import check_plot
from tests.support import small_models as small
from tests.support.arrays import normal
from tests.support.commands import python
from tests.support.paths import DATA
from tests.support.reading import assert_same_bits, opened, values
from tests.support.sampling import for_all
from tests.support.strategies import CODED

UP = "model.layers.0.mlp.up_proj.weight"
CUSTOM = Format(Table([-1, -0.3, 0, 0.2, 1]), 16, Format(Int(5, signed=False), 3, BF16))
FORMATS = [
    *map(weight_format, BUILT_IN),
    *map(
        weight_format, ["f32", "f16", "bf16", "int1_g8", "uint3_g24", "int7", "fp8_e5m2fnuz_g4x16", "fp5_e2m2_tensor"]
    ),
    weight_format(CUSTOM),
    *(weight_format(Format(CODED[name], 16, rotation=8)) for name in ("base 5", "two tables", "computed trellis")),
    Format(Int(4, signed=False), (2, 8), Format(Float(4, 3), (3, 2), F16), zero=F16),
]


def stored(matrix, format, order=None):
    return Stored(matrix.shape, format, encode(np.atleast_2d(matrix), format).rows, order)


def requantised(folder, format="int4_g32"):
    """A checkpoint, and its tensors with the matrices in a format."""
    source = opened(folder)
    with safe_open(folder / "model.safetensors", "np") as file:
        shapes = json.loads(file.metadata().get("bitlathe.tensors", "{}"))
        shapes = {name: tuple(entry["shape"]) for name, entry in shapes.items()} or {
            name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())
        }
    tensors = {name: source.tensors.find(name, shape) for name, shape in shapes.items()}
    matrices = {
        name: stored(values(each), weight_format(format)) for name, each in tensors.items() if "norm" not in name
    }
    return source, tensors | matrices


def save(destination, folder, format="int4_g32", overwrite=False):
    save_checkpoint(destination, *requantised(folder, format), silent, overwrite=overwrite)
    return destination


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@for_all(st.integers(1, 8), st.integers(1, 70), st.data())
def test_a_bit_stream_is_a_little_endian_number(bits, count, data):
    codes = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=count, max_size=count))
    stream = sum(code << bits * place for place, code in enumerate(codes)).to_bytes(-(-bits * count // 8), "little")
    assert pack(np.array([codes], np.uint8), bits).tobytes() == stream
    assert unpack(np.frombuffer(stream, np.uint8)[None], bits, count).tolist() == [codes]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_declaration_comes_back(format):
    assert from_json(json.loads(json.dumps(to_json(format)))) == format


def test_a_declaration_can_use_names():
    by_hand = {
        "element": [-1, -0.3, 0, 0.2, 1],
        "group": 16,
        "scale": {"element": "uint5", "group": 3, "scale": "bf16"},
    }
    assert from_json(by_hand) == CUSTOM
    assert from_json({"element": "nf4", "group": 64}) == from_json("nf4") == BUILT_IN["nf4"]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (4, "a format is 4"),
        ({"group": 32}, "a format is"),
        ({"element": "int4", "grop": 32}, "'grop'"),
        ({"element": "int4_g32"}, "an element is 'int4_g32'"),
        ({"element": ["a", "b"]}, "a table"),
        ({"element": "int4", "group": 2.5}, "group is 2.5"),
        ({"element": "int4", "scale": "f17"}, "unknown format 'f17'"),
        (json.loads('{"element": "int4", "scale":' * 400 + '"f16"' + "}" * 400), "a format is"),
    ],
)
def test_a_bad_declaration_is_refused(declaration, message):
    with pytest.raises(FormatError, match=message):
        from_json(declaration)


def test_every_format_comes_back_and_takes_its_nominal_bits(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("bitlathe.checkpoints.saved._JOB_ELEMENTS", 3000)
    order = np.random.default_rng(0).permutation(301)
    ragged = {f"ragged.{n}": stored(normal(37, 301), each, lambda: order) for n, each in enumerate(FORMATS)}
    even = {f"even.{n}": stored(normal(6, 3072), each) for n, each in enumerate(FORMATS)}
    for tensors in (ragged, even):
        size = save_checkpoint(tmp_path / "saved", opened(tiny), tensors, silent, threads=3)
        saved = opened(tmp_path / "saved").tensors
        for name, original in tensors.items():
            assert saved.find(name, original.shape).format == original.format
            assert_same_bits(values(saved.find(name, original.shape)), values(original))
    assert size == sum(each.nbytes(6, 3072) for each in FORMATS)


def test_a_model_saved_in_version_1_opens_and_is_written_the_same(tmp_path):
    """Never make these files again: they stand for those that users have."""
    model, expected = opened(DATA / "saved_v1"), np.load(DATA / "saved_v1_expected.npz")
    tensors = {name: model.tensors.find(name, expected[name].shape) for name in expected if name.endswith("weight")}
    for name, tensor in tensors.items():
        assert_same_bits(values(tensor), expected[name])
    assert tensors[UP].format == weight_format(CUSTOM)
    logits = bl.LLM(DATA / "saved_v1", activations="f32").logits(expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=0.02)  # Those of transformers. The KV cache is f16.
    save_checkpoint(tmp_path / "again", model, tensors, silent)
    again, first = (load_file(folder / "model.safetensors") for folder in (tmp_path / "again", DATA / "saved_v1"))
    np.testing.assert_equal(again, first)


def test_the_description_is_kept_and_transformers_refuses_the_weights(tiny_copy, tmp_path):
    source, tensors = requantised(tiny_copy, "int8")
    source.config.values["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    save_checkpoint(tmp_path / "saved", source, tensors, silent)
    saved = opened(tmp_path / "saved")
    assert saved.config.values == source.config.values | {"quantization_config": {"quant_method": "bitlathe"}}
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert saved.text(file) == source.text(file)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def entry(**changes):
    return {
        "bitlathe.tensors": json.dumps(
            {UP: {"shape": [101, 72], "format": to_json(weight_format("int4_g32"))} | changes}
        )
    }


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"bitlathe.version": "4"}, {}, "version '4'.*Upgrade"),
        ({"bitlathe.version": "3"}, {}, "bitlathe.formats in the metadata"),
        (entry(activations="nf4"), {}, "activations in .* are not implemented"),
        ({"bitlathe.tensors": "[]"}, {}, "bitlathe.tensors in the metadata"),
        (entry(shape=[101, 2**30]), {}, f"{UP} has shape"),
        (entry(format="int9"), {}, f"cannot load {UP}"),
        (entry(format={"element": "int4"}), {}, "lacks a part"),
        ({}, {f"{UP}.scale": np.ones(3, np.float16)}, rf"{UP}.scale has shape \(3,\)"),
        ({}, {f"{UP}.order": np.arange(1, 73, dtype=np.int32)}, "does not name each column once"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(metadata, tensors, message, tiny, tmp_path):
    path = save(tmp_path / "saved", tiny) / "model.safetensors"
    with safe_open(path, "np") as file:
        metadata = file.metadata() | metadata
    save_file(load_file(path) | tensors, path, metadata)
    with pytest.raises(ModelError, match=message):
        opened(path.parent).tensors.find(UP, (101, 72))


def test_nothing_but_a_saved_model_is_replaced(tiny_copy, tmp_path, monkeypatch):
    before = snapshot(tmp_path)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    for destination, message in (
        (tiny_copy, "not a model that Bitlathe saved"),
        (tmp_path, "not a model that Bitlathe saved"),
        (tiny_copy / "config.json", "it is a file"),
        (tiny_copy / "config.json" / "saved", "config.json is a file"),
        (".", "the current folder"),
        ("", "the name is empty"),
    ):
        with pytest.raises(ModelError, match=message):
            check_destination(destination)
        with pytest.raises(ModelError, match=message):
            save(destination, tiny_copy)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("case", ["onto itself", "another model", "with no atomic swap"])
def test_saving_again_keeps_a_users_files(case, tiny_copy, tmp_path, monkeypatch):
    (tiny_copy / "chat_template.jinja").write_text("old")
    (tmp_path / "out" / "saved").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(folder := save(tmp_path / "out" / "saved", tiny_copy, "int8"))
    (folder / "notes").mkdir()
    extras = {Path("README.md"): b"Mine", Path("notes/config.json"): b"Mine too"}
    for path, content in extras.items():
        (folder / path).write_bytes(content)
    (tiny_copy / "chat_template.jinja").unlink()
    source = folder if case == "onto itself" else tiny_copy
    expected = snapshot(save(tmp_path / "fresh", source)) | extras
    if case == "with no atomic swap":
        monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    save(link, source, overwrite=case == "onto itself")
    assert snapshot(folder) == expected and os.listdir(folder.parent) == ["saved"] and link.is_symlink()


def command(*arguments):
    assert CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).exit_code == 0


def access(*paths):
    return [(status.st_mode, status.st_uid, status.st_gid) for status in map(os.stat, paths)]


@pytest.mark.parametrize("is_another_model", [False, True])
def test_saving_never_widens_access(is_another_model, tiny_copy, tmp_path):
    (folder := tmp_path / "out" / "saved").mkdir(0o750, parents=True)
    empty = access(folder)
    assert access(save(folder, tiny_copy)) == empty
    (folder / "notes").mkdir(0o700)
    paths = [folder, folder / "notes", folder / "config.json", folder / "model.safetensors"]
    paths[-2].chmod(0o444), paths[-1].chmod(0o600)
    for path in paths if os.geteuid() == 0 else ():
        os.chown(path, 1234, 5678)
    before, meanwhile = access(*paths), set()
    if is_another_model:
        (tiny_copy / "chat_template.jinja").write_text("new")

    def watch(*_):
        meanwhile.update(path.stat().st_mode & 0o777 for path in folder.parent.glob(".*"))

    save_checkpoint(folder, *requantised(tiny_copy, "int8"), watch)
    assert access(*paths) == before and meanwhile == {0o700}
    assert access(*folder.glob("*.jinja")) == before[-1:] * is_another_model


def test_a_new_model_has_the_usual_permissions(tiny, tmp_path):
    (tmp_path / "folder").mkdir(), (tmp_path / "file").touch()
    saved = save(tmp_path / "saved", tiny)
    assert access(saved, saved / "model.safetensors") == access(tmp_path / "folder", tmp_path / "file")


def test_a_description_file_of_the_users_is_never_deleted(tiny, tiny_copy, tmp_path):
    template = save(folder := tmp_path / "saved", tiny, "f16") / "chat_template.jinja"
    template.write_bytes(mine := b"Mine\r\n")
    for source in (folder, tiny):  # Being read as a part of the source does not make it Bitlathe's.
        save(folder, source, overwrite=True)
        assert template.read_bytes() == mine
    before = snapshot(folder)
    (tiny_copy / "config.json").write_text(json.dumps(opened(tiny).config.values | {"rms_norm_eps": 0.1}))
    with pytest.raises(ModelError, match=r"chat_template\.jinja .* would apply to the different model"):
        save(folder, tiny_copy, overwrite=True)
    assert snapshot(folder) == before


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "config.json"])
def test_a_file_that_the_user_added_or_edited_is_replaced_only_on_request(file, tiny_copy, tmp_path):
    (save(folder := tmp_path / "saved", tiny_copy) / file).write_text('{"mine": 1}')
    (tiny_copy / "chat_template.jinja").write_text("Theirs")
    before = snapshot(folder)
    with pytest.raises(ModelError, match=f"would replace .*{file}.*--overwrite"):
        save(folder, tiny_copy)
    assert snapshot(folder) == before
    assert snapshot(save(folder, tiny_copy, overwrite=True)) == snapshot(save(tmp_path / "fresh", tiny_copy))


@pytest.mark.parametrize("name", ["saved", "link", "saved/../saved", "linked_files"])
def test_a_model_replaces_itself_with_a_less_exact_copy_only_on_request(name, tiny, tmp_path):
    before = snapshot(folder := save(tmp_path / "saved", tiny, "int8"))
    (tmp_path / "link").symlink_to(folder)
    shutil.copytree(folder, tmp_path / "linked_files", copy_function=os.symlink)
    arguments = "quantize", tmp_path / name, "--output", folder
    with pytest.raises(ModelError, match=r"is the model being read.*--overwrite"):
        command(*arguments, "--weights", "int2_g32")
    assert snapshot(folder) == before
    command(*arguments)  # An exact copy loses nothing.
    command(*arguments, "--weights", "int2_g32", "--overwrite")
    assert opened(folder).tensors.find(UP, (101, 72)).format == weight_format("int2_g32")


def with_activations(folder, **changes):
    """A compressed-tensors checkpoint whose one quantised layer rounds its inputs."""
    settings = json.loads(json.dumps(small.QUANTISED[5][0]))
    settings["config_groups"]["group_0"]["input_activations"] |= changes
    parts = {UP: (normal(32, 32) * 30).astype("i1"), f"{UP}_scale": np.full((32, 1), 0.01, "f4")}
    config = {"config.json": small.CONFIG | {"quantization_config": settings}}
    return small.write_folder(folder, small.TENSORS | parts, small.DESCRIPTION | config)


def version(folder):
    with safe_open(folder / "model.safetensors", "np") as file:
        return file.metadata()["bitlathe.version"]


def test_a_saved_model_keeps_its_activations_for_as_long_as_its_weights(tmp_path):
    source = with_activations(tmp_path / "source", type="float", strategy="token")
    command("quantize", source, "--output", tmp_path / "once")
    command("quantize", tmp_path / "once", "--output", tmp_path / "twice")
    expected = bl.LLM(source).logits([1, 2, 3])
    assert_same_bits(bl.LLM(tmp_path / "twice").logits([1, 2, 3]), expected)
    assert (bl.LLM(tmp_path / "twice", activations="int8_g32").logits([1, 2, 3]) != expected).any()
    command("quantize", source, "--weights", "up_proj=int4_g32", "--output", tmp_path / "other")
    assert opened(tmp_path / "other").tensors.find(UP, (32, 32)).activations is None
    assert (version(tmp_path / "twice"), version(tmp_path / "other")) == ("2", "1")


def test_activations_that_are_not_implemented_are_refused_after_saving_too(tmp_path):
    command("quantize", with_activations(tmp_path / "source", dynamic=False), "--output", tmp_path / "saved")
    with pytest.raises(ModelError, match=r"input_activations .* not implemented"):
        bl.LLM(tmp_path / "saved")


def test_a_model_saved_in_version_2_opens():
    """Never make its files again."""
    stored = opened(DATA / "saved_v2").tensors.find(UP, (32, 32))
    assert stored.activations == Format(Float(4, 3), scale=Format(Float(8, 23)))
    assert_same_bits(values(stored), np.load(DATA / "saved_v2_expected.npy"))


def test_a_model_saved_in_version_3_opens():
    """Never make its files again. It has one matrix of each kind that the version added."""
    tensors = opened(DATA / "saved_v3").tensors
    for name, expected in np.load(DATA / "saved_v3_expected.npz").items():
        np.testing.assert_allclose(
            tensors.find(name, expected.shape).values(0, len(expected), name), expected, atol=1e-6
        )
    assert tensors.find(UP, (32, 32)).input_scale == 0.25


def test_no_report_plot_or_export_replaces_a_file_of_another_kind(tmp_path):
    explain = "explain", "y[i] += x[i,j]", "--sizes", "i=8,j=8", "--html"
    writers = {
        "page.html": lambda path: command(*explain, path),
        **dict.fromkeys(["plot.png", "plot.svg", "plot.pdf"], check_plot),
        **dict.fromkeys(["net.o", "net.h", "net.weights"], lambda path: bl.export(lambda x: x + x, normal(4), path)),
    }
    for name, write in writers.items():
        write(path := tmp_path / name)
        if path.exists():  # One of its own kind is replaced, and stays private.
            path.chmod(0o600)
            write(path)
            assert path.stat().st_mode & 0o777 == 0o600
        path.write_text("Mine")
        with pytest.raises(bl.BitlatheError, match=f"{name} exists, and is not"):
            write(path)
        assert path.read_text() == "Mine"
        for each in tmp_path.glob("net.*"):
            each.unlink()


def test_an_error_leaves_the_old_model(tiny, tmp_path):
    before = snapshot(save(tmp_path / "saved", tiny).parent)
    source, tensors = requantised(tiny, "f16")
    encoded = tensors[UP].read(0, 101)
    tensors[UP] = replace(tensors[UP], read=replace(encoded, codes=encoded.codes * np.nan).rows)
    with pytest.raises(FormatError, match=f"{UP} holds NaN"):
        save_checkpoint(tmp_path / "saved", source, tensors, silent)
    assert snapshot(tmp_path) == before and os.listdir(tmp_path) == ["saved"]


KILLED_AT_EVERY_STEP = """
import itertools, os, shutil, sys
import ml_dtypes, numpy as np
from bitlathe.checkpoints.folder import Folder
from bitlathe.checkpoints.saved import save_checkpoint
from pathlib import Path

source, root = Folder(Path({source!r})), Path({root!r})
expected = np.load({expected!r})
tensors = {{name: source.tensors.find(name, expected[name].shape) for name in expected if name.endswith("weight")}}
for step in itertools.count():
    folder = shutil.copytree(root / "old", root / str(step) / "saved")
    if os.fork() == 0:
        steps = itertools.count()
        def die(event, arguments):
            if event.startswith(("open", "os.", "shutil.", "ctypes.")) and next(steps) == step:
                os._exit(9)
        sys.addaudithook(die)
        save_checkpoint(folder, source, tensors, lambda *_: None)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != 9:
        break
"""


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(tiny, tmp_path):
    old, source = save(tmp_path / "old", tiny), DATA / "saved_v1"
    (old / "README.md").write_text("Mine")
    model, expected = opened(source), np.load(DATA / "saved_v1_expected.npz")
    tensors = {name: model.tensors.find(name, expected[name].shape) for name in expected if name.endswith("weight")}
    save_checkpoint(tmp_path / "new", model, tensors, silent)
    new = snapshot(tmp_path / "new") | {Path("README.md"): b"Mine"}
    paths = {"source": str(source), "root": str(tmp_path), "expected": str(DATA / "saved_v1_expected.npz")}
    result = python(KILLED_AT_EVERY_STEP.format(**paths))
    assert result.returncode == 0 and not result.stderr, result.stderr
    folders = sorted(tmp_path.glob("*/saved"), key=lambda folder: int(folder.parent.name))
    is_new = [[snapshot(old), new].index(snapshot(folder)) for folder in folders]
    assert is_new == sorted(is_new) and is_new.count(0) > 20 and is_new.count(1) > 1
    last_old = folders[is_new.count(0) - 1]
    assert len(os.listdir(last_old.parent)) == 2
    assert os.listdir(save(last_old, tiny).parent) == ["saved"]  # The next save clears up.
