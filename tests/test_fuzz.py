"""A quick slice of the fuzzer in `fuzzing/`. Each run is a process of its own, since the fuzzer forks."""

import os
import re
import sys

import pytest

from tests.support.commands import python
from tests.support.paths import ROOT

_FIRST_FAULT = """
from tests.fuzzing.run import outcomes
from bitlathe.codegen import approximations, pipeline
{plant}
fault = next(outcome for outcome in outcomes(range(60)) if outcome.is_fault)
print(fault.kind, fault.detail)
"""


def fuzzing(code, cache):
    return python(code, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]), BITLATHE_CACHE=str(cache))


@pytest.mark.sweep
def test_random_graphs_agree_with_the_interpreter(tmp_path):
    result = fuzzing("from tests.fuzzing.__main__ import main; exit(main(['0-59']))", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = {kind: int(count) for count, kind in re.findall(r"(\d+) ([a-z ]+)", result.stdout.splitlines()[-1])}
    assert counts["passed"] > 45, "most bounds must be sharp enough to show a small error"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        ("approximations._EXP = (0.499, *approximations._EXP[1:])", "failed .*elements of .* are wrong"),
        (
            "real = pipeline.Binary; pipeline.Binary = lambda code, scratch: real(code, scratch // 2)",
            "crashed .*SIGSEGV",
        ),
    ],
    ids=["a wrong constant", "too little scratch"],
)
def test_a_planted_fault_is_found(plant, symptom, tmp_path):
    result = fuzzing(_FIRST_FAULT.format(plant=plant), tmp_path)
    assert re.match(symptom, result.stdout, re.DOTALL), result.stdout + result.stderr
