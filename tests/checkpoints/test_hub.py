"""Naming a model on the Hub, by its tag, its file and its revision. The Hub's own client talks to a stand-in."""

import json

import pytest
from gguf import GGMLQuantizationType as Type

import bitlathe as bl
from bitlathe.errors import ModelError
from tests.support.arrays import normal
from tests.support.commands import command
from tests.support.gguf_files import EMBEDDING, KEYS, write
from tests.support.models import edit_json
from tests.support.reading import opened

FILES = ("m-Q4_K_M", "m-UD-Q4_K_M", "m-Q4_K", "m-IQ4_XS", "m.BF16", "m-f16", "mmproj-m-F16", "m-UD-Q2_K_XL")
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture
def published(hub, tmp_path):
    """A repository as its publishers lay one out, with a config beside the GGUF files."""
    (folder := tmp_path / "remote").joinpath("Q8_0").mkdir(parents=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for name in FILES:
        write(folder / f"{name}.gguf", KEYS | {"general.name": name})
    tensors = EMBEDDING | {"output_norm.weight": (normal(64), Type.F32)}
    write(folder / "Q8_0/m-Q8_0.gguf", tensors=tensors, split_max_tensors=1)
    hub.publish("owner/name", folder)
    return folder


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        (":Q4_K_M", ["m-Q4_K_M.gguf"]),
        (":q4_k@main", ["m-Q4_K.gguf"]),
        ("@main:UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        (":F16", ["m-f16.gguf"]),
        (":Q8_0", PARTS),
        (f"/{PARTS[0]}", PARTS),
        ("@main/m.BF16.gguf", ["m.BF16.gguf"]),
    ],
)
def test_a_name_fetches_its_files_alone_and_only_once(suffix, files, hub, published):
    path = opened(f"owner/name{suffix}").path
    assert sorted(hub.fetched) == files and path.read_bytes() == (published / files[0]).read_bytes()
    hub.requests = 0
    assert opened(f"owner/name{suffix}").path == path and not hub.requests


def test_a_tag_chooses_in_a_local_folder_too(published):
    assert opened(f"{published}:iq4_xs").path == published / "m-IQ4_XS.gguf"
    assert opened(f"{published}:Q8_0").path == published / PARTS[0]


def test_a_repository_with_one_gguf_model_needs_no_tag(hub, tmp_path):
    (folder := tmp_path / "remote").mkdir()
    for name in ("m-Q4_0.gguf", "mmproj-F16.gguf"):
        write(folder / name)
    hub.publish("owner/name", folder)
    assert opened("owner/name").path.name == "m-Q4_0.gguf" and hub.fetched == ["m-Q4_0.gguf"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/name", "several GGUF models. Name one of these.*Q8_0/m-Q8_0-00001-of-00002.gguf, m-IQ4_XS.gguf"),
        ("owner/name:Q4", "no GGUF model with the tag Q4. .*m-Q4_K_M.gguf"),
        ("owner/name/other.gguf", "has no file other.gguf. .*m-Q4_K_M.gguf"),
        ("owner/name:Q4_K_M@v9", "has no revision 'v9'"),
        ("owner/other:Q4_K_M", "unknown model 'owner/other'"),
        ("owner/name:", "there is no folder or file"),
    ],
)
def test_a_wrong_name_is_refused_before_any_download(name, message, hub, published):
    with pytest.raises(ModelError, match=message):
        opened(name)
    assert not hub.fetched


def test_with_no_network_only_what_was_downloaded_opens(hub, published):
    path = opened("owner/name:Q4_K_M").path
    hub.is_down = True
    assert opened("owner/name:Q4_K_M").path == path
    with pytest.raises(ModelError, match="cannot be downloaded"):
        opened("owner/name:F16")


def test_a_revision_is_a_branch_a_pull_request_or_a_commit(hub, tiny_copy):
    commits = {}
    for revision, context in (("main", 100), ("v1.0", 200), ("refs/pr/7", 300)):
        edit_json(tiny_copy / "config.json", max_position_embeddings=context)
        commits[context] = hub.publish("owner/name", tiny_copy, revision)
    for is_down in (False, True):
        hub.is_down = is_down
        for suffix, context in (("@v1.0", 200), ("", 100), ("@refs/pr/7", 300), (f"@{commits[200]}", 200)):
            checkpoint = opened(f"owner/name{suffix}")
            assert checkpoint.config.count("max_position_embeddings") == context
            assert "lm_head.weight" in checkpoint.tensors


def test_python_and_the_command_line_take_the_same_names(hub, tiny, published, tmp_path):
    hub.publish("owner/name", tiny, "original")
    assert bl.LLM("owner/name@original").logits([1, 2]).tobytes() == bl.LLM(tiny).logits([1, 2]).tobytes()
    assert command("quantize", "owner/name@original", "--output", tmp_path / "saved").exit_code == 0
    assert json.loads((tmp_path / "saved/config.json").read_text())["hidden_size"] == 72
    for arguments in (("run", "owner/name:Q8_0", "Hi"), ("explain", "owner/name:Q8_0")):
        with pytest.raises(ModelError, match=r"m-Q8_0-00001-of-00002\.gguf"):  # It has no layers and no tokenizer.
            command(*arguments)
