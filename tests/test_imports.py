"""Who imports whom. Imports inside functions and under TYPE_CHECKING count."""

import re
import runpy
import sys
from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

from tests.support.paths import ROOT


def imports_of(package):
    graph = grimp.build_graph(package, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def circle_in(package):
    """Modules of which each imports the next, and the last is the first. Empty if there are none."""
    try:
        TopologicalSorter(imports_of(package)).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_source_files_import_each_other_in_a_circle():
    assert circle_in("bitlathe") == []


def test_a_hidden_circle_is_found(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "a": "from ring import b",
        "b": "def later():\n    import ring.c",
        "c": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from . import a",
    }
    (tmp_path / "ring").mkdir()
    for name, source in sources.items():
        (tmp_path / f"ring/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert set(circle_in("ring")) == {"ring.a", "ring.b", "ring.c"}


def test_no_test_module_is_imported():
    statement = re.compile(r"^ *(?:from|import) [\w., ]*\btest_\w+", re.MULTILINE)
    assert statement.search("from tests.llm import test_llm") and statement.search("from .test_llm import llm")
    assert [line for path in ROOT.glob("tests/**/*.py") for line in statement.findall(path.read_text())] == []


def test_windows_is_refused_at_the_import(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="WSL"):
        runpy.run_path(ROOT / "src/bitlathe/__init__.py")
