"""Users' code depends on every line of public_surface.txt, so a changed line needs an upgrade step in the changelog.

`python -m tests.test_public_surface` prints the surface as it is.
"""

import enum
import inspect
import operator
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import typer
from numpy.lib.mixins import NDArrayOperatorsMixin

import bitlathe as bl
import bitlathe.torch
from bitlathe import lang
from bitlathe.cli.commands import app
from bitlathe.exporting.export import Files
from bitlathe.llm.replies import Generation
from bitlathe.llm.server.access import Access
from bitlathe.llm.server.app import create_app
from bitlathe.report.explain import Explanation
from bitlathe.sim import ptx
from bitlathe.torch.options import Options
from tests.support.paths import ROOT

FIGURES = "bank_conflicts global_bytes instructions sectors wavefronts"
OPERATORS = {"__call__", "__iter__", "__len__", *(name for name in dir(operator) if name.startswith("__"))}
# These have helpers that are internal. Of any other class, every member with no leading underscore is public.
MEMBERS = {
    **dict.fromkeys((bl.Codebook, bl.Function, bl.Radix, bl.Tables, bl.Trellis), "bits"),
    bl.Float: "exponent mantissa signed specials",
    bl.Format: "element group minimum rotation scale zero",
    bl.Int: "bits signed",
    bl.Level: "bandwidth capacity granule name output_capacity units ways",
    bl.Table: "values",
    bl.Target: "gigahertz levels name",
    ptx.Counters: f"{FIGURES} conflicted lines matching",
    ptx.EmulationError: "block kind line text thread",
    ptx.LineCounters: f"{FIGURES} bytes_per_thread line text threads",
    ptx.Memory: "allocate fill free read write",
    ptx.Module: "",
}
# Users get these, and do not make them.
RECEIVED = (bl.BitlatheError, lang.Layout, lang.Procedure, lang.Tile, ptx.Counters, ptx.LineCounters, ptx.Module)


def signature(function):
    """Without its annotations, which name internal types."""
    parameters = (p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values())
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def members(name, kind, example=None):
    own = {key for base in kind.__mro__ if base.__module__.startswith("bitlathe") for key in vars(base)}
    present = own | {*getattr(example, "__dict__", ())} | {f.name for f in (fields(kind) if is_dataclass(kind) else ())}
    public = MEMBERS[kind].split() if kind in MEMBERS else [key for key in present if not key.startswith("_")]
    for key in sorted(present.intersection(public)):
        member = getattr(kind, key, None)
        yield f"{name}.{key}{signature(member) if inspect.isroutine(member) else ''}"
    mixed_in = vars(NDArrayOperatorsMixin).keys() if issubclass(kind, NDArrayOperatorsMixin) else set()
    operators = (key.strip("_") for key in sorted((own | mixed_in) & OPERATORS) if callable(getattr(kind, key)))
    if kind not in MEMBERS and (listed := " ".join(operators)):
        yield f"{name} has {listed}"


def names():
    examples = {ptx.EmulationError: ptx.EmulationError(ptx.Fault.TRAP, "")}
    for module in (bl, lang, bitlathe.torch, ptx):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if isinstance(value, enum.EnumType):
                yield from (f"{name}.{each.name} = {each.value!r}" for each in value)
            elif inspect.isclass(value):
                is_made = value not in (*RECEIVED, *examples)
                yield name + (signature(value) if is_made else "")
                yield from members(name, value, examples.get(value))
            else:
                yield name + (signature(value) if callable(value) else "")


def results():
    def nothing(x):
        pass

    kinds = {
        "quantize": type(bl.quantize(np.ones((1, 8)), "f32")),
        "explain": Explanation,
        "export": Files,
        "LLM.generate": Generation,
        "lang.function": type(lang.function(nothing)),
        "lang.kernel": type(lang.kernel(nothing)),
    }
    for maker, kind in kinds.items():
        yield from members(f"bitlathe.{maker}(...)", kind)
    yield from (f"torch.compile option {field.name}={field.default!r}" for field in fields(Options))


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for each in command.params:
            spelling = each.name.upper() if each.param_type_name == "argument" else " ".join(each.opts)
            kind = "flag" if getattr(each, "is_flag", False) else "values" if each.multiple else "value"
            yield f"bitlathe {name} {spelling}: {kind}, {'required' if each.required else repr(each.default)}"
        if not command.params:
            yield f"bitlathe {name}"


def routes():
    for path, methods in sorted(create_app(SimpleNamespace(name="model"), Access(), 1).openapi()["paths"].items()):
        yield from (f"{method.upper()} {path}" for method in methods)


def variables():
    source = "".join(path.read_text() for path in Path(bl.__file__).parent.rglob("*.py"))
    return sorted({*re.findall(r"BITLATHE_[A-Z_]+", source)})


def surface():
    return [*names(), *results(), *commands(), *routes(), *variables()]


def test_the_public_surface_is_as_it_was():
    assert surface() == (ROOT / "tests/public_surface.txt").read_text().splitlines()
    assert issubclass(ptx.EmulationError, bl.BitlatheError) and issubclass(bl.BitlatheError, ValueError)


def test_the_manual_mentions_all_of_it():
    pages = (path for path in (ROOT / "docs").glob("*.md") if path.stem not in ("architecture", "performance"))
    words = {*re.findall(r"\w+", "".join(path.read_text() for path in pages))}
    last_names = {line.rpartition("(...)")[2].split("(")[0].split()[0].rpartition(".")[2] for line in surface()}
    options = {line.split()[2].strip("-:").replace("-", "_") for line in commands() if " --" in line}
    spelled = {
        word.replace("-", "_")
        for path in (ROOT / "docs").glob("*.md")
        for word in re.findall(r"--([\w-]+)", path.read_text())
    }
    assert sorted((last_names | options) - words - spelled - {""}) == []


if __name__ == "__main__":
    print("\n".join(surface()))
