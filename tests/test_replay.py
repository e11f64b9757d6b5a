"""tools/replay.py says that something has changed if, and only if, it has."""

import os
import runpy
import subprocess
import sys

import pytest

from bitlathe.codegen.llvm_text import FunctionText
from bitlathe.frontends import weight
from tests.support.paths import ROOT

TOOL = str(ROOT / "tools/replay.py")
LABELS = [f"linear int4_g32 int8_g32 on {target}" for target in ("cortex-a72", "sm_80")]
ONLY = ["--only", "|".join(LABELS)]


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    """From another process, with other addresses and another order in its sets."""
    path = tmp_path_factory.mktemp("replay") / "before.json"
    subprocess.run([sys.executable, TOOL, *ONLY, "--save", path], env=os.environ | {"PYTHONHASHSEED": "1"}, check=True)
    return path


@pytest.fixture
def compare(before, monkeypatch, capsys):
    def status_and_lines():
        monkeypatch.setattr(sys, "argv", [TOOL, *ONLY, "--compare", str(before)])
        return runpy.run_path(TOOL)["main"](), capsys.readouterr().out.splitlines()

    return status_and_lines


def all_changed(part):
    return 1, [*(f"{label}: {part}" for label in LABELS), "2 programs hashed, 2 changed"]


def test_the_same_source_gives_the_same_hashes(compare):
    assert compare() == (0, ["2 programs hashed, 0 changed"])


def test_a_change_to_the_code_is_seen(compare, monkeypatch):
    text = FunctionText.text
    monkeypatch.setattr(FunctionText, "text", lambda *arguments: text(*arguments).replace("add nuw nsw", "add", 1))
    assert compare() == all_changed("code")


def test_a_change_to_the_packed_weights_is_seen(compare, monkeypatch):
    planes = weight.packed_planes
    monkeypatch.setattr(weight, "packed_planes", lambda *arguments: planes(*arguments)[::-1])
    assert compare() == all_changed("weights")
