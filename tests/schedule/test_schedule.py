from contextlib import suppress

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from bitlathe.backends.cpu.loops import ByRule
from bitlathe.errors import ScheduleError
from bitlathe.ir.builder import array
from bitlathe.ir.compute import compute, loop_nest, reduce
from bitlathe.ir.expr import Op, Size, select
from bitlathe.ir.printer import show
from bitlathe.ir.stmt import For
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import walk
from bitlathe.schedule.primitives import parallel, reorder, split, vectorize
from bitlathe.targets.host import find_target
from tests.support.kernels import run_interpreted, run_native
from tests.support.sampling import for_all

STEPS = ["split", "reorder", "vectorize", "parallel"]
ROWS = Size("rows")
A, B = array("a", f32, ROWS, 7), array("b", f32, 7, 6)
CASES = {
    "transpose": (compute("y", (7, ROWS), lambda i, j: A[j, i] * 2), lambda a, b: a.T * 2),
    "shift": (
        compute("y", (ROWS, 6), lambda i, j: select(j < 3, A[i, j + 1], B[0, 5 - j])),
        lambda a, b: np.where(np.arange(6) < 3, a[:, 1:], b[0, ::-1]),
    ),
    "row maximum": (
        compute("y", (ROWS,), lambda i: reduce(Op.MAX, 7, lambda r: A[i, r] - 9)),
        lambda a, b: a.max(1) - 9,
    ),
    "column sum": (
        compute("y", (7,), lambda j: reduce(Op.ADD, ROWS, lambda r: A[r, j] + 1)),
        lambda a, b: (a + 1).sum(0),
    ),
    "matmul": (compute("y", (ROWS, 6), lambda i, j: reduce(Op.ADD, 7, lambda r: A[i, r] * B[r, j])), np.matmul),
    "running sum": (
        compute("y", (ROWS, 7), lambda i, j: reduce(Op.ADD, j + 1, lambda r: A[i, r])),
        lambda a, b: a.cumsum(1),
    ),
    "integer quotient": (
        compute("y", (ROWS,), lambda i: reduce(Op.MAX, 7, lambda r: -90 // (A[i, r] * 2 + 11).cast(i32)).cast(f32)),
        lambda a, b: (-90 // (a * 2 + 11)).max(1),
    ),
    "total": (
        compute("y", (), lambda: reduce(Op.ADD, ROWS, lambda i: reduce(Op.MAX, 7, lambda j: A[i, j]))),
        lambda a, b: a.max(1).sum(),
    ),
}


def check(kernel, name, rows, target=None):
    """Whole numbers, so that no order of summation rounds."""
    definition, oracle = CASES[name]
    a, b = (np.random.default_rng(rows).integers(-5, 6, shape).astype(np.float32) for shape in ((rows, 7), (7, 6)))
    expected = np.asarray(oracle(a, b), np.float32)
    arrays = {A: a, B: b, ROWS: rows, definition.output: np.full(expected.shape, np.nan, np.float32)}
    np.testing.assert_array_equal(run_interpreted(kernel, arrays)[definition.output], expected)
    np.testing.assert_array_equal(run_native(kernel, arrays, target)[definition.output], expected)


def loops_of(kernel):
    return [node.var for node in walk(*kernel.body) if isinstance(node, For)]


def after(step, kernel, at, factor):
    """`at` counts the loops in the order of the text."""
    loops = loops_of(kernel)
    if step == "reorder":
        return reorder(kernel, *reversed(loops[at : at + 2]))
    if step == "parallel":
        return parallel(kernel, loops[0])
    kernel, _, inner = split(kernel, loops[at], factor)
    return vectorize(kernel, inner) if step == "vectorize" else kernel


@for_all(st.sampled_from(list(CASES)), st.integers(1, 9), st.data(), examples=150)
def test_any_accepted_schedule_computes_the_same(name, rows, data):
    """An example counts only if it changed the kernel. Hypothesis fails the test if none does."""
    kernel = plain = loop_nest(CASES[name][0], "scheduled")
    for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5)):
        if not (loops := loops_of(kernel)):
            break
        at, factor = data.draw(st.integers(0, len(loops) - 1)), data.draw(st.sampled_from([1, 2, 3, 4, 8]))
        with suppress(ScheduleError):
            kernel = after(step, kernel, at, factor)
            if step == "parallel":
                break
    assume(show(kernel) != show(plain))
    check(kernel, name, rows)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", ["transpose", "shift"])
def test_independent_loops_take_every_step(name, step):
    plain = loop_nest(CASES[name][0], "scheduled")
    kernel = after(step, plain, at=int(step == "vectorize"), factor=4)
    assert show(kernel) != show(plain)
    check(kernel, name, rows=9)


@pytest.mark.parametrize("name", CASES)
def test_the_rules_vectorise_every_group(name, target):
    kernel = ByRule(CASES[name][0]).build(find_target(target))
    assert "iota(" in show(kernel)
    for rows in (1, 70):
        check(kernel, name, rows, target)


def test_illegal_steps_are_refused_with_the_reason():
    kernel = loop_nest(CASES["matmul"][0], "matmul")
    i, j, r = loops_of(kernel)
    halved, _, _ = split(kernel, r, 2)
    for step, message in [
        (lambda: parallel(kernel, r), "Its iterations would race"),
        (lambda: parallel(kernel, j), "not the outermost"),
        (lambda: reorder(kernel, r, j), "hold the next and nothing else"),
        (lambda: vectorize(kernel, i), "not a constant power of two"),
        (lambda: split(kernel, i, 0), "by 1 or more"),
        (lambda: split(halved, r, 2), "no loop over"),
    ]:
        with pytest.raises(ScheduleError, match=message):
            step()
