import numpy as np
import pytest

from bitlathe.errors import InvalidIRError
from bitlathe.ir.affine import bounds, lane_stride
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Size, Var, iota, lift, maximum, minimum
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.interpret import evaluate
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import LoopKind
from bitlathe.ir.types import f16, f32, i32
from bitlathe.ir.verify import verify
from tests.support.indices import FREE, SMALL, indices
from tests.support.kernels import run_interpreted
from tests.support.sampling import for_all


@for_all(indices, examples=400)
def test_simplifying_keeps_an_indexs_value_and_bounds_hold_it(index):
    simpler = simplify(index)
    assert simpler.dtype == index.dtype
    for small in range(4):
        for free in (-17, -4, -1, 0, 1, 2, 7, 30):
            values = evaluate(index, {SMALL: small, FREE: free})
            np.testing.assert_array_equal(evaluate(simpler, {SMALL: small, FREE: free}), values)
            assert bounds(index).low <= values.min() and values.max() <= bounds(index).high


def test_a_vector_within_one_row_is_seen_to_be_contiguous():
    assert lane_stride(simplify((FREE * 16 + iota(16)) % 64)) == (FREE % 4 * 16, 1)
    assert lane_stride(simplify((FREE * 16 + iota(16)) // 64)) == (FREE // 4, 0)
    assert lane_stride(simplify((FREE * 8 + iota(16)) % 64)) is None
    assert simplify(minimum(SMALL, 9) + maximum(SMALL, 9)) is SMALL + 9


def triangle(names="xy", factor=2.0):
    n = Size("n")
    k, (x, y) = Builder(), (array(name, f32, n, n) for name in names)
    for i in k.parallel(n):
        for j in k.serial(n, "j"):
            with k.when(j <= i):
                k.store(y[i, j], (x[i, j] - 1) * factor)
    return k.kernel("triangle")


def test_kernels_print_like_python():
    assert show(triangle()).splitlines() == [
        "kernel triangle(y, x, n):",
        "    y: f32[n, n]",
        "    x: f32[n, n]",
        "    for task in parallel(n):",
        "        for j in range(n):",
        "            if j <= task:",
        "                y[task, j] = (x[task, j] - 1.0) * 2.0",
    ]


def test_shared_subexpressions_do_not_blow_up_the_text():
    value = Var("x", f32)
    for _ in range(200):
        value = value * value + 1
    assert len(show(value)) < 50_000


def test_fingerprints_ignore_names_and_nothing_else():
    def digest(*arguments):
        return fingerprint(triangle(*arguments).body).digest

    assert digest("xy") == digest("ab")
    assert len({digest("xy", factor) for factor in (2.0, 3.0, 0.0, -0.0)}) == 4


X, H = array("x", f32, 8), array("h", f16, 8)


def use_after_scope(k):
    for i in k.serial(8):
        k.store(X[i], 0)
    k.store(X[i], 1)


def nested_parallel(k):
    for _ in k.serial(2):
        for i in k.parallel(8):
            k.store(X[i], 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (use_after_scope, "i is not in scope"),
        (nested_parallel, "parallel loop must be the whole"),
        (lambda k: k.store(X[0], lift(1, i32)), "i32 is stored in a place of f32"),
        (lambda k: k.store(X[0], X[iota(4)]), "f32x4 is stored in a place of f32"),
        (lambda k: k.store(X[0], X[0] + lift(1, i32)), "f32 and i32 are mixed"),
        (lambda k: k.store(X[iota(4)], X[iota(4)] + X[iota(2)]), "are mixed"),
        (lambda k: k.store(X[0, 0], 0), "1 dimensions, not 2"),
        (lambda k: k.store(H[0], H[0] + H[1]), "for storage"),
        (lambda k: k.store(X[0], X[0] // X[1]), "// is applied to f32"),
        (lambda k: [k.store(X[i], 0) for i in k.loop(SMALL, 8, LoopKind.SERIAL)], "leave its variable's bounds"),
    ],
)
def test_the_verifier_names_the_broken_rule(build, message):
    k = Builder()
    build(k)
    with pytest.raises(InvalidIRError, match=message):
        verify(k.kernel("broken"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda k: X[8], "out of bounds"),
        (lambda k: X[-1], "out of bounds"),
        (lambda k: k.scratch("s", f32, 2)[0], "before"),
    ],
)
def test_the_interpreter_checks_every_access(value, message):
    k = Builder()
    k.store(X[0], value(k))
    with pytest.raises(InvalidIRError, match=message):
        run_interpreted(k.kernel("broken"), {X: np.zeros(8, np.float32)})


def test_python_cannot_branch_on_a_kernels_value():
    with pytest.raises(TypeError, match="when"):
        bool(SMALL < 2)
