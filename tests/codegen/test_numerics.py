"""Scalar operations against NumPy and SciPy, on every instruction set here and on an emulated GPU."""

import operator
import re
from itertools import product

import numpy as np
import pytest
from scipy import special

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir import functions as fn
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Op, Size, binary, iota, lift, maximum, select
from bitlathe.ir.interpret import evaluate
from bitlathe.ir.printer import show
from bitlathe.ir.reductions import REDUCTIONS
from bitlathe.ir.types import bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from tests.support.cpus import TARGET_CASES
from tests.support.gpus import GPU_TARGETS
from tests.support.kernels import run_graph
from tests.support.paths import ROOT

TYPES = {dtype.numpy: dtype for dtype in (boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64)}
SPECIAL = [0, 1e-45, 1e-39, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 89, 104, 2**23 - 0.5, 2**24, 3e38, np.inf, np.nan]
SPECIAL = np.array([sign * x for x in SPECIAL for sign in (1.0, -1.0)], np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=[*TARGET_CASES, GPU_TARGETS[0]])
def anywhere(request):
    return request.param


def mapped(function, *inputs, target):
    g = Graph()
    buffers = [array("x", TYPES[x.dtype], len(x)) for x in inputs]
    y = g.output(nn.elementwise(g, "y", function, *buffers))
    return run_graph(g, dict(zip(buffers, inputs, strict=True)), target)[y]


def mapped_together(functions, *inputs, target):
    """As one kernel, which compiles much faster than one for each. Their results have one type."""

    def chosen(row, i):
        values = [function(*(x[i] for x in buffers)) for function in functions]
        for number, value in enumerate(values):
            values[0] = select(row.equals(number), value, values[0])
        return values[0]

    g, buffers = Graph(), [array("x", TYPES[x.dtype], len(x)) for x in inputs]
    y = g.output(g.compute("y", (len(functions), len(inputs[0])), chosen))
    return run_graph(g, dict(zip(buffers, inputs, strict=True)), target)[y]


def assert_same(actual, expected, name=""):
    np.testing.assert_array_equal(actual.astype(expected.dtype), expected, name, strict=True)
    is_number = expected == expected
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]), name)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def floats(count, seed):
    """Of every exponent, of ordinary sizes, and near 1."""
    rng = np.random.default_rng(seed)
    anything = rng.integers(1 << 32, size=count, dtype=np.uint32).view(np.float32)
    ordinary = [rng.uniform(-limit, limit, count) for limit in (1, 4, 110)]
    near_one = 1 + rng.standard_normal(count) * 10 ** rng.uniform(-7, 0, count)
    return rng.permutation(np.concatenate([anything, *ordinary, near_one]).astype(np.float32))


def ulps(actual, exact):
    rounded = exact.astype(np.float32)
    is_plain = np.isfinite(rounded) & (exact != 0)
    assert_same(actual[~is_plain], rounded[~is_plain])
    return (abs(actual - exact) / np.spacing(abs(rounded)))[is_plain].max()


def documented_errors():
    text = (ROOT / "docs/numerics.md").read_text()
    rows = re.findall(r"^\| ((?:`\w+`(?:, )?)+) \| ([\d.]+) \|$", text, re.MULTILINE)
    return {name: float(most) for names, most in rows for name in re.findall(r"\w+", names)}


def reference(name):
    return {"erf": special.erf, "rsqrt": lambda x: 1 / np.sqrt(x)}.get(name) or getattr(np, name)


@pytest.mark.parametrize(("name", "most"), documented_errors().items())
def test_functions_are_as_exact_as_the_manual_says(name, most, anywhere):
    count = 100 if anywhere in GPU_TARGETS else 40_000
    inputs = pairs(SPECIAL) if name in ("pow", "atan2") else (SPECIAL,)
    inputs = [np.concatenate([x, floats(count, seed)]) for seed, x in enumerate(inputs)]
    actual = mapped(getattr(fn, name), *inputs, target=anywhere)
    assert ulps(actual, reference(name)(*(x.astype(float) for x in inputs))) <= most


def test_the_manual_has_a_table_of_errors():
    assert {"exp", "log", "tanh", "erf", "sin", "pow"} <= documented_errors().keys()


def test_activations_match_their_definitions(target):
    x = np.concatenate([SPECIAL, floats(2000, 0)])
    wide = x.astype(float)
    inner = np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)
    expected = [special.expit(wide) * factor for factor in (1, wide)]
    expected += [wide * special.ndtr(wide), wide * special.expit(2 * inner)]
    actual = mapped_together([fn.sigmoid, fn.silu, fn.gelu, fn.gelu_tanh], x, target=target)
    np.testing.assert_allclose(
        actual, expected, rtol=1e-6, atol=2 * 7 * 2**-24
    )  # erf's error, times x / 2 where 1 + erf cancels.


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_operations_on_floats(dtype, anywhere):
    exact = {
        **{operation: operation for operation in (operator.add, operator.sub, operator.mul, operator.truediv)},
        lambda a, b: -a: lambda a, b: -a,
        lambda a, b: fn.fabs(a): lambda a, b: abs(a),
        lambda a, b: fn.sqrt(a): lambda a, b: np.sqrt(a),
        lambda a, b: fn.floor(a): lambda a, b: np.floor(a),
        lambda a, b: fn.ceil(a): lambda a, b: np.ceil(a),
        lambda a, b: fn.trunc(a): lambda a, b: np.trunc(a),
        lambda a, b: fn.round_even(a): lambda a, b: np.rint(a),
        lambda a, b: fn.nan_maximum(a, b) + 0: lambda a, b: np.maximum(a, b) + 0,
        lambda a, b: fn.nan_minimum(a, b) + 0: lambda a, b: np.minimum(a, b) + 0,
        lambda a, b: fn.nan_maximum(a, 1): lambda a, b: np.maximum(a, 1),
        fn.copy_sign: np.copysign,
    }
    a, b = pairs(np.concatenate([SPECIAL, [2.0**52 - 0.5, 1e300]]).astype(dtype))
    for row, expected in zip(mapped_together([*exact], a, b, target=anywhere), exact.values(), strict=True):
        assert_same(row, expected(a, b))


def test_remainders_of_floats_are_exact(anywhere):
    count = 50 if anywhere in GPU_TARGETS else 20_000
    a, b = (np.concatenate([x, floats(count, seed)]) for seed, x in enumerate(pairs(SPECIAL[::3])))
    fmod, remainder, quotient = mapped_together([fn.fmod, fn.remainder, fn.floor_divide], a, b, target=anywhere)
    assert_same(fmod, np.fmod(a, b))
    np.testing.assert_array_equal(remainder, a % b)
    assert_same(quotient, a // b)


def integers(dtype):
    info = np.iinfo(dtype.numpy)
    values = [0, 1, 2, 3, 7, -1, -2, -7, info.bits - 1, info.bits, 100, info.min, info.min + 1, info.max, info.max // 3]
    return np.array([dtype.wrapped(value) for value in values], dtype.numpy)


@pytest.mark.parametrize("dtype", [i8, u8, i16, i32, u32, i64], ids=str)
def test_integers_wrap_and_never_trap(dtype, anywhere):
    same = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.lshift, operator.rshift]
    same += [lambda a, b: (a * 4 + 1) // 4, lambda a, b: (a * 6 + b) % 3, lambda a, b: a * 100 * 100 * 100 * 100 // 5]
    exact = {
        **{operation: operation for operation in same},
        lambda a, b: (a + 1 > a).cast(dtype): lambda a, b: a + 1 > a,
        lambda a, b: maximum(a + 1, a): lambda a, b: np.maximum(a + 1, a),
        lambda a, b: fn.fabs(a): lambda a, b: abs(a),
        lambda a, b: fn.pow(a, 11): lambda a, b: a**11,
        fn.fmod: np.fmod,
        fn.trunc_divide: lambda a, b: (a - np.fmod(a, b)) // b,
    }
    a, b = pairs(integers(dtype))
    for row, expected in zip(mapped_together([*exact], a, b, target=anywhere), exact.values(), strict=True):
        np.testing.assert_array_equal(row, expected(a, b))


INTEGERS = [i8, u8, i16, i32, u32, i64, i64, i64, u64]
INTEGER_OPS = [op for op in Op if op is not Op.DIV]


def random_integer(rng, dtype, leaves, depth):
    def operand(dtype=dtype):
        return random_integer(rng, dtype, leaves, depth - 1)

    match rng.integers(2) if depth == 0 else rng.integers(10):
        case 0:
            return lift(int(rng.choice(integers(dtype))), dtype)
        case 1:
            return leaves[rng.integers(len(leaves))].cast(dtype)
        case 2:
            return operand(INTEGERS[rng.integers(len(INTEGERS))]).cast(dtype)
        case 3:
            return select(operand() < operand(), operand(), operand())
    return binary(INTEGER_OPS[rng.integers(len(INTEGER_OPS))], operand(), operand()).cast(dtype)


@pytest.mark.parametrize("seed", range(4))
def test_random_integer_expressions_agree_with_the_interpreter(seed, anywhere):
    """They mix data with a position, of which the simplifier knows the bounds."""
    rng, (a, b) = np.random.default_rng(seed), pairs(integers(i64))
    g, x, y = Graph(), array("x", i64, len(a)), array("y", i64, len(a))

    def element(i):
        return random_integer(rng, INTEGERS[rng.integers(len(INTEGERS))], [x[i], y[i], i, i * 8 - 40], 4).cast(i64)

    outputs = [g.output(g.compute("z", x.shape, element)) for _ in range(4)]
    results = run_graph(g, {x: a, y: b}, anywhere)
    for definition, z in zip(g.operations, outputs, strict=True):
        expected = evaluate(definition.at(iota(len(a)))[1], {x: a, y: b})
        np.testing.assert_array_equal(results[z], np.broadcast_to(expected, len(a)), show(definition.value))


def test_a_hash_of_a_position_wraps():
    def hashed(i):
        return (i * 6364136223846793005 + 1) * 6364136223846793005 // 5 % 1000

    g, x = Graph(), array("x", i64, Size("n"))
    outputs = [g.output(g.compute("y", shape, hashed)) for shape in ((50,), x.shape)]
    results = run_graph(g, {x: np.arange(50)})
    for y in outputs:
        np.testing.assert_array_equal(results[y], hashed(np.arange(50)))


@pytest.mark.parametrize("to", TYPES.values(), ids=str)
def test_every_cast(to, anywhere):
    signed = [-100.75, -1, -0.5] * (to.numpy.kind != "u")
    numbers = np.resize([0, 0.25, 1, 2.5, 100.5, 127, *signed], 15)
    inputs = [integers(dtype) if dtype.is_integer else numbers.astype(dtype.numpy) for dtype in TYPES.values()]
    casts = [lambda *x, at=at: x[at].cast(to) for at in range(len(inputs))]
    for row, x in zip(mapped_together(casts, *inputs, target=anywhere), inputs, strict=True):
        np.testing.assert_array_equal(row, x.astype(to.numpy), str(x.dtype))


def test_a_cast_that_does_not_fit_spoils_nothing_else(anywhere):
    def with_constant(x):
        return (lift(np.inf, f32).cast(i32) | x.cast(i32) | 1) & 1

    np.testing.assert_array_equal(mapped(with_constant, SPECIAL, target=anywhere), 1)


UFUNCS = {Op.ADD: np.add, Op.MUL: np.multiply, Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor}
UFUNCS |= {Op.MAX: np.maximum, Op.NAN_MAX: np.maximum, Op.MIN: np.minimum, Op.NAN_MIN: np.minimum}


@pytest.mark.parametrize("dtype", [boolean, i8, i64, f32, f64], ids=str)
def test_every_reduction(dtype, anywhere):
    rng = np.random.default_rng(0)
    values = rng.choice([-2, -1, 1, 2], (6, 37)) * np.array([[1], [1], [1], [0], [1], [1]])
    values[4], values[5] = abs(values[4]), -abs(values[5])
    values[1, 36] = 0
    values = values.astype(dtype.numpy)
    with_nan = values.copy()
    with_nan[[0, 2], [36, 5]] = np.nan if dtype.is_float else 1
    g, x, z, expected = Graph(), array("x", dtype, 6, 37), array("z", dtype, 6, 37), {}
    for op in REDUCTIONS[: 6 if dtype.is_float else None]:
        source, data = (x, values) if op in (Op.MAX, Op.MIN) else (z, with_nan)
        y = g.compute("y", (6,), lambda i, op=op, source=source: reduce(op, 37, lambda j: source[i, j]))
        expected[g.output(y)] = UFUNCS[op].reduce(data, 1, dtype.numpy)
    results = run_graph(g, {x: values, z: with_nan}, anywhere)
    for y, wanted in expected.items():
        np.testing.assert_array_equal(results[y], wanted)


@pytest.mark.parametrize(("dtype", "width"), [*product([boolean, f16, f32], [1, 19])], ids=str)
def test_padding_reads_nothing_outside(dtype, width, anywhere):
    g, x = Graph(), array("x", dtype, 3, width)
    copy = g.compute("copy", x.shape, lambda i, j: x[i, j].cast(f64).cast(dtype))
    rows = g.compute("rows", (2000, width), lambda i, j: fn.where((i >= 1) & (i < 4), copy[i - 1, j], 1))
    columns = g.compute("columns", (3, width + 9), lambda i, j: fn.where(j < width, x[i, j]))
    values = (np.arange(3 * width).reshape(3, width) % 5).astype(dtype.numpy)
    g.output(rows), g.output(columns)
    results = run_graph(g, {x: values}, anywhere)
    np.testing.assert_array_equal(results[rows], np.pad(values, ((1, 1996), (0, 0)), constant_values=1))
    np.testing.assert_array_equal(results[columns], np.pad(values, ((0, 0), (0, 9))))


def test_the_interpreter_narrows_a_bf16_by_way_of_32_bits():
    assert [evaluate(lift(value, bf16).cast(u8), {}).item() for value in (-1.5, 300)] == [255, 44]
