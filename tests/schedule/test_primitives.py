"""The scheduling primitives on random nests, against the interpreter and the compiled code."""

import inspect
import os
import random
import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from bitlathe.errors import KernelError, ScheduleError
from bitlathe.ir.stmt import Source
from bitlathe.ir.walk import rewrite
from bitlathe.lang.interface import Interface
from bitlathe.lang.primitives import kernel_of
from bitlathe.lang.procedures import procedure_of
from bitlathe.schedule.primitives.edit import Edit
from tests.support.arrays import guarded
from tests.support.random_nests import BUFFERS, random_arrays, random_nest, random_step

SEEDS = range(*map(int, os.environ.get("NEST_SEEDS", "0 120").split()))
INTERFACE = Interface("nest", inspect.signature(lambda a, b, c, v: None), {b.name: b for b in BUFFERS})


def result_of(run, seed, **options):
    arrays = [guarded(array) for array in random_arrays(seed).values()]
    run(*arrays, **options)
    return np.concatenate([array.ravel() for array in arrays])


def is_harmless(p, step, seed):
    """Whether the step, taken with no check of dependences, changes nothing on three sets of data and has no race."""
    with mock.patch.object(Edit, "forbid"):
        try:
            forced = getattr(p, step[0])(*step[1], **step[2])
            return all(np.array_equal(*(result_of(x.interpret, s) for x in (p, forced))) for s in range(seed, seed + 3))
        except (KernelError, ScheduleError):
            return False


@pytest.mark.sweep
def test_a_step_is_refused_or_changes_nothing_and_most_legal_ones_are_accepted():
    accepted, needless, needed = Counter(), Counter(), Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        # With a line to name, the interpreter also looks for races.
        body = rewrite(random_nest(rng).body, statement=lambda stmt: replace(stmt, source=Source(__file__, 1)))
        p = procedure_of(INTERFACE, body)
        expected = result_of(p.interpret, seed)
        for _ in range(9):
            if not (step := random_step(rng, kernel_of(p))):
                continue
            try:
                after = getattr(p, step[0])(*step[1], **step[2])
            except ScheduleError as error:
                if "the same element" in str(error):
                    (needless if is_harmless(p, step, seed) else needed)[step[0]] += 1
                continue
            np.testing.assert_array_equal(
                result_of(after.interpret, seed), expected, f"seed {seed}, {step}\n{p}\n{after}"
            )
            p = after
            accepted[step[0]] += 1
        # A copy of a copy may move bytes that were never written. That is harmless, but the emulator objects.
        is_copied_twice = re.search(r"stage\('\w\w", repr(p.schedule))
        for target in [None, *["emulate:sm_80"] * (seed % 4 == 0 and not is_copied_twice)]:
            np.testing.assert_array_equal(result_of(p, seed, target=target), expected, f"seed {seed}, {target}\n{p}")

    print(f"accepted {dict(accepted)}\nrefused, though harmless {dict(needless)}\nrefused rightly {dict(needed)}")
    checked = ("reorder", "fuse", "fission", "vectorize", "parallel", "bind", "pipeline")
    assert accepted.keys() == {*checked, "split", "unroll", "stage", "lift"}
    assert needed.keys() >= set(checked)
    assert sum(accepted[kind] for kind in checked) > 0.8 * sum(accepted[kind] + needless[kind] for kind in checked)
