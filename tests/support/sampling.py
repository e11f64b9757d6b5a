"""Long tests in two parts: a quarter for `make test`, and the rest, which is marked `sweep`."""

import functools
import inspect
import math

import pytest
from hypothesis import HealthCheck, example, given, seed, settings

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def sweep_over(names, cases, **options):
    """As `pytest.mark.parametrize`, with all but every fourth case marked."""
    is_single = isinstance(names, str) and "," not in names
    rows = [(case,) if is_single else case for case in cases]
    marked = [pytest.param(*row, marks=pytest.mark.sweep if n % 4 else ()) for n, row in enumerate(rows)]
    return pytest.mark.parametrize(names, marked, **options)


def for_all(*strategies, examples=100, including=(), **named):
    """As Hypothesis's `given`, in two cases with seeds of their own. The first also runs those in `including`."""
    quarter = math.ceil(examples / 4)

    def split(test):
        first = settings(SEEDED, max_examples=quarter)(given(*strategies, **named)(test))
        for arguments in including:
            first = example(*arguments)(first)
        # One more, since every run begins with the simplest example.
        rest = seed(1)(settings(SEEDED, max_examples=examples - quarter + 1)(given(*strategies, **named)(test)))

        @pytest.mark.parametrize("part", [first, pytest.param(rest, marks=pytest.mark.sweep)], ids=["first", "rest"])
        @functools.wraps(test)
        def run(part, **fixtures):
            part(**fixtures)

        names = ("part", *inspect.signature(first).parameters)  # pytest finds fixtures by them.
        run.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        return run

    return split
