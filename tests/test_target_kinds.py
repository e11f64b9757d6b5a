"""Outside the folders that describe targets and generate their code, hardly any line asks what kind a target is."""

import ast
import re

from tests.support.paths import ROOT

MOST_LINES = 5
OWNERS = {"targets", "codegen", "backends"}
KIND = re.compile(r"\b(Cpu|Gpu)(Program|Backend)?\b")


def classes_tested_by(node):
    match node:
        case ast.Call(ast.Name("isinstance" | "issubclass"), [_, classes]) | ast.MatchClass(cls=classes):
            return [classes]
        case ast.MatchValue(value):
            return [value]
        case ast.Compare(left, _, others):
            return [left, *others]
    return []


def lines_that_ask(source):
    tested = (each for node in ast.walk(ast.parse(source)) for each in classes_tested_by(node))
    return sorted({each.lineno for each in tested if KIND.search(ast.unparse(each))})


def test_few_lines_ask_what_kind_a_target_is():
    package = ROOT / "src/bitlathe"
    sources = {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}
    outside = {path: text for path, text in sources.items() if path.parts[0] not in OWNERS and KIND.search(text)}
    found = [f"{path}:{line}" for path, text in outside.items() for line in lines_that_ask(text)]
    assert outside and len(found) <= MOST_LINES, found


def test_every_way_of_asking_is_found():
    source = """isinstance(target, Cpu | Gpu)
isinstance(program, (int, gpu.GpuProgram))
type(backend) is CpuBackend
target.__class__ in (Gpu,)
match target:
    case Gpu(name="sm_80"): pass
    case nvidia.Gpu: pass
def build(cpu: Cpu) -> Gpu: return isinstance(Cpu(), Target)
"""
    assert lines_that_ask(source) == [1, 2, 3, 4, 6, 7]
