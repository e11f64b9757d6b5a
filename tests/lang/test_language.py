"""What `@kernel` and `@function` compute, on a CPU, on a GPU and in the interpreter."""

import io
import math
import runpy
from collections import namedtuple
from contextlib import nullcontext
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
import torch
from rich.console import Console

import bitlathe as bl
from bitlathe import lang
from bitlathe.graph import pipeline as compiling
from bitlathe.lang import f32, i32, repeat, spatial
from tests.support.arrays import guarded, normal
from tests.support.gpus import NEWEST, assemble
from tests.support.paths import ROOT
from tests.support.strategies import OWN_3_BITS

EVERYWHERE = pytest.mark.parametrize("where", ["interpreter", None, NEWEST])


def run(function, where, *arguments):
    return function.interpret(*arguments) if where == "interpreter" else function(*arguments, target=where)


def whole(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


@pytest.fixture
def kernels(monkeypatch):
    """The kinds of those that graphs were compiled to."""
    found, plan = [], compiling.plan_groups

    def noted(grouped, stages):
        found.extend(type(group).__name__ for group in grouped.groups)
        return plan(grouped, stages)

    monkeypatch.setattr(compiling, "plan_groups", noted)
    return found


def control_flow(x, out):
    """Plain Python gives the answer."""
    for i in range(len(x) - 1, -1, -2):
        if x[i] == 0 or (i > 0 and x[i - 1] > 7):
            continue
        a, b, steps = 0, 1, 0
        while b < abs(x[i]) * 9 and not steps >= 7:
            a, b = b, a + b
            steps += 1
        if -3 < x[i] <= 4:
            share = a / 2
        elif x[i] % 2:
            share = -7 // x[i]
        else:
            share = max(a, 20, x[i] ** 2)
        out[i] = share + (x[i + 1] if i + 1 < len(x) else 0.5)
        out[i] -= sum(x[j] * j for j in (0, 2))


@EVERYWHERE
def test_a_kernel_does_what_python_does(where):
    x, expected, out = whole(41, dtype=np.int64), np.zeros(41, np.float32), np.zeros(41, np.float32)
    control_flow(x.tolist(), expected)
    run(lang.kernel(control_flow), where, guarded(x), out)
    np.testing.assert_array_equal(out, expected)


def array_steps(x, y):
    """NumPy gives the answer."""
    y[:] = x[::-1].T
    y[1:] += y[:-1]
    row = y[2]
    row *= 2
    y[0], y[1] = y[1] + 0, y[0] + 0
    y[3, None] = x.reshape(5, 6).max(axis=1, keepdims=True)[:, 0] - x[..., -1].sum() + x.min()
    y[4:, 1::2] = (x[:2, :2] @ x[1:3, 3:5]) * (x[0, :2] > 0)


@EVERYWHERE
def test_tiles_do_what_arrays_do(where):
    x, expected, out = whole(5, 6), np.zeros((6, 5), np.float32), np.zeros((6, 5), np.float32)
    array_steps(x, expected)
    run(lang.kernel(array_steps), where, guarded(x), out)
    np.testing.assert_array_equal(out, expected)


@lang.kernel
def mixed(a, b, out):
    for i in range(len(a)):
        out[0, i], out[1, i], out[2, i] = a[i] + b[i], a[i] * b[i] - 3, a[i] < b[i]


@pytest.mark.parametrize("types", ["i1 i1", "i1 u1", "u2 i4", "i8 f8", "f4 f8", "? i1"])
def test_types_mix_as_in_numpy(types):
    a, b = (np.array([100, 127, 3, 0]).astype(dtype) for dtype in types.split())
    mixed(a, b[::-1], out := np.zeros((3, 4)))
    np.testing.assert_array_equal(out, [a + b[::-1], a * b[::-1] - 3, a < b[::-1]])


@lang.kernel
def applied(function, x, out):
    out[:] = function(x)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: -x, np.array([True, False]), [-1, 0]),
        (lambda x: lang.ceil_div(x, 16), np.array([0, 240, 241, 255], np.uint8), [0, 15, 16, 16]),
        (lambda x: lang.ceil_div(x, 2), np.array([-3, 2**31 - 1], np.int32), [-1, 2**30]),
        *((each, np.array([2**24 + 1, -3], np.int32), [2**24 + 1, -3]) for each in (lang.floor, lang.ceil, lang.round)),
    ],
)
def test_functions_of_integers_are_exact(function, x, expected):
    applied(function, x, out := np.zeros(len(x)))
    assert out.tolist() == expected


@lang.kernel
def scale(x, out, factor: f32, offset=0):
    out[...] = x * factor + offset


def test_arrays_come_as_users_have_them():
    x = normal(6, 8)
    for view in (x, x.T, x[::-2, 1::3], np.broadcast_to(x[0], (3, 8)), x[:0], x[0, 0, ...], x.astype(">f4")):
        scale(view, out := np.zeros((*view.shape, 2), np.float32)[..., 0], 2.5)
        np.testing.assert_array_equal(out, view * 2.5)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        scale(x.astype(dtype), out := np.zeros(x.shape, dtype), 3, offset=1)
        np.testing.assert_array_equal(out, (x.astype(dtype).astype(np.float32) * 3 + 1).astype(dtype))
    tensor = torch.tensor(x)
    scale(tensor, tensor, -1)
    np.testing.assert_array_equal(tensor, -x)
    assert tensor._version == 1


def test_symbolic_sizes_and_annotated_numbers_compile_once(kernels):
    n = lang.size("n")

    @lang.kernel
    def differences(x: f32[n], out: f32[n - 1], factor: f32):
        i = lang.program_id() * 8 + lang.arange(8)
        lang.store(out[i], factor * lang.load(x[i + 1] - x[i], i < n - 1), i < n - 1)

    for length in (1, 9, 30):
        x, out = whole(length), guarded(np.zeros(length - 1, np.float32))
        differences[lang.ceil_div(length, 8)](guarded(x), out, length)
        np.testing.assert_array_equal(out, length * np.diff(x))
    assert kernels == ["Custom"]
    with pytest.raises(bl.BitlatheError, match=r"takes out as f32\[n - 1\], and n is 30, but it is f32\[30\]"):
        differences[1](x, x.copy(), 1)


@lang.kernel
def transpose_by_layouts(x, out):
    for thread in lang.threads(32):
        across = x[:].map(repeat(2, 1).spatial(4, 8)) * 2
        down = across.map(spatial(8, 1).repeat(1, 2).spatial(1, 4))
        own = lang.registers(2)
        own[:] = thread
        for i, j in spatial(8, 1).repeat(1, 2).spatial(1, 4).on(thread):
            out[j, i] = down[i, j] + own[1] - thread


@lang.kernel
def scan(x, out):
    sums = lang.shared(40, i32)
    for thread in lang.threads(40):
        sums[thread], distance = x[thread], 1
        while distance < 40:
            lang.barrier()
            before = sums[thread - distance] if thread >= distance else 0
            lang.barrier()
            sums[thread] += before
            distance *= 2
        out[thread] = sums[thread]


@EVERYWHERE
def test_threads_trade_values_through_layouts_and_barriers(where):
    x, out = whole(8, 8), np.zeros((8, 8), np.float32)
    run(transpose_by_layouts, where, x, out)
    np.testing.assert_array_equal(out, 2 * x.T)
    x, out = whole(40, dtype=np.int32), np.zeros(40, np.int32)
    run(scan, where, x, out)
    np.testing.assert_array_equal(out, x.cumsum())


@lang.kernel
def block_product(a, b, c):
    for top in lang.parallel(0, a.shape[0], 32):
        total = 0
        for start in range(0, a.shape[1], 32):
            total += a[top : top + 32, start : start + 32].pad() @ b[start : start + 32].pad(32, 24)
        lang.store(c[top : top + 32].pad(32, 24), total - total.max(axis=0))


@pytest.mark.parametrize("where", [None, NEWEST])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8])
def test_a_product_of_blocks_takes_tensor_cores_where_they_are_exact(dtype, where):
    a, b, c = whole(32, 40, dtype=dtype), whole(40, 19, dtype=dtype, seed=1), np.zeros((32, 19), np.float32)
    run(block_product, where, guarded(a), guarded(b), c)
    product = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(c, product - product.max(axis=0))
    assert ("mma.sync" in block_product.procedure(a, b, c).emit(target="sm_80")) == (dtype is not np.float32)


def test_the_gpu_lessons_keep_their_tiles_in_registers(tmp_path):
    lessons = ROOT / "examples"
    matmul = runpy.run_path(str(lessons / "lesson_07_gpu_matmul.py"))["matmul"]
    attention = runpy.run_path(str(lessons / "lesson_08_flash_attention.py"))["attention"]
    square, heads = lang.f16[512, 512], lang.f16[8, 512, 64]
    code = matmul[8, 8].procedure(square, square, f32[512, 512]).emit(target="sm_80")
    assert code.count("bar.sync") == 2  # One before the loop, and one in each step.
    for ptx in (code, attention.procedure(heads, heads, heads, heads, 64).emit(target="sm_80")):
        assert assemble(ptx.encode(), "sm_80", tmp_path).spilled_bytes == 0


@lang.function
def gather_and_convolve(table, rows, taps):
    picked = lang.compute((len(rows), table.shape[1]), lambda i, j: table[rows[i], j])
    blurred = lang.compute(
        picked.shape, lambda i, j: lang.sum(len(taps), lambda r: lang.where(j >= r, picked[i, j - r], 0) * taps[r])
    )
    least = lang.compute((), lambda: lang.min(picked.shape, lambda i, j: blurred[i, j]))
    return blurred - least, lang.compute(len(rows), lambda i: rows[i] // 2 == lang.round(table[0, 0])), table


@EVERYWHERE
def test_computes_gather_pad_reduce_and_mix_with_numpy(where):
    table, rows, taps = whole(7, 10), np.array([6, 0, 3, 3], np.int32), whole(3, seed=1)
    table[0, 0] = 1
    blurred = np.stack([np.convolve(row, taps)[:10] for row in table[rows]])
    results = run(gather_and_convolve, where, guarded(table), rows, taps)
    for found, expected in zip(results, (blurred - blurred.min(), rows // 2 == 1, table), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    with pytest.raises(bl.BitlatheError, match=r"table\[.*out of bounds(.|\n)*table\[rows\[i\], j\]"):
        run(gather_and_convolve, where, guarded(table), rows + 1, taps)


def test_a_function_returns_the_kind_of_array_that_it_took():
    double = lang.function(lambda x: lang.compute(x.shape, lambda *i: lang.exp(x[i]) * 2))
    torch.testing.assert_close(double(torch.ones(2, 3).T), torch.full((3, 2), 2 * math.e))
    np.testing.assert_allclose(
        double(np.ones(3, np.float32)), np.full(3, 2 * math.e, np.float32), rtol=1e-6, strict=True
    )


@lang.kernel
def running_sums(x, out):
    for i in lang.parallel(x.shape[0]):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[i, j]
            out[i, j] = total


@lang.kernel
def raise_diagonal(x):
    for i in range(min(x.shape)):
        x[i, i] += 100


@EVERYWHERE
def test_a_kernel_in_a_graph_takes_its_neighbours_in(where, kernels):
    @lang.function
    def fused(x, bias):
        running_sums(np.abs(x.T) + 1, sums := lang.empty(x.shape[::-1]))
        return np.maximum(sums - bias, 0).astype(np.float16)

    x, bias = whole(9, 5), whole(9, seed=1)
    expected = np.maximum((np.abs(x.T) + 1).cumsum(axis=1) - bias, 0).astype(np.float16)
    np.testing.assert_array_equal(run(fused, where, x, bias), expected, strict=True)
    assert kernels == ["Custom"] * (where != "interpreter")


@EVERYWHERE
def test_a_kernel_updates_an_array_between_other_operators(where):
    @lang.function
    def layer(x, w):
        y = lang.compute(x.shape, lambda i, j: 2 * x[i, j])
        before = y + 0
        raise_diagonal(y)
        running_sums(bl.linear(y, w), sums := lang.empty((len(x), w.shape[0])))
        return before, sums, sums.sum(axis=1)

    x = whole(3, 32)
    for seed in (1, 2):
        w = bl.quantize(normal(5, 32, seed=seed), OWN_3_BITS)
        sums = ((2 * x + 100 * np.eye(3, 32)) @ w.dequantize().T).cumsum(axis=1)
        for found, expected in zip(run(layer, where, x, w), (2 * x, sums, sums.sum(axis=1)), strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-3)


@lang.kernel
def decode(w, out):
    for top in lang.parallel(0, w.shape[0], 8):
        lang.store(out[top : top + 8].pad(), w[top : top + 8].pad())


@pytest.mark.parametrize("where", [None, NEWEST])
@pytest.mark.parametrize("format", ["f16", "int8", "uint4_g32", "nf4", "mxfp4", "fp8_e4m3", "q4_k"])
def test_a_kernel_reads_any_format(format, where):
    w, out = bl.quantize(normal(11, 256), format), np.zeros((11, 256), np.float32)
    run(decode, where, w, out)
    np.testing.assert_allclose(out, w.dequantize(), rtol=1e-6, atol=1e-7)


def test_only_the_interpreter_prints(capsys, monkeypatch):
    @lang.kernel
    def chatty(x):
        for i in range(2):
            print(f"{{{i}}}: {x[i, 0] / 3:.2f}", x[i] > 0, "done", sep=", ")
            x[i, 0] = 0

    chatty(np.array([[1.0, -1], [2, 5]], np.float32))
    assert capsys.readouterr().out == ""
    monkeypatch.setenv("BITLATHE_INTERPRET", "1")
    chatty(np.array([[1.0, -1], [2, 5]], np.float32))
    assert capsys.readouterr().out == "{0}: 0.33, [ True False], done\n{1}: 0.67, [ True  True], done\n"


def test_a_layout_deals_every_element_once_and_draws_itself():
    layout = repeat(4, 1).spatial(16, 8)
    assert (layout.shape, layout.workers, layout.on(9)) == ((64, 8), 128, [(1, 1), (17, 1), (33, 1), (49, 1)])
    assert sorted(point for worker in range(130) for point in layout.on(worker)) == [*np.ndindex(64, 8)]
    columns = spatial(1, 2).spatial(2, 1).repeat(1, 2)
    assert eval(repr(columns)) == columns
    assert str(columns).splitlines()[1:] == ["0:0 0:1 2:0 2:1", "1:0 1:1 3:0 3:1"]
    cells = ElementTree.fromstring(columns._repr_html_()).findall(".//td")
    assert [cell.text for cell in cells] == str(columns).split()[-8:]
    assert len({cell.get("style") for cell in cells}) == columns.workers
    Console(file=(terminal := io.StringIO()), force_terminal=True, color_system="truecolor").print(columns)
    assert terminal.getvalue().count("48;2;") >= columns.workers
    assert len(str(repeat(9999, 9999)).splitlines()) == 65


Pair = namedtuple("Pair", "first second")


def values_in_containers(x):
    kept = {"pair": Pair(x[0], x[1])}
    for value in (x[1], x[0]):
        x[0] = x[2] + value
    x[1] = kept["pair"].first


def an_integer_or_a_half(x):
    for i in range(4):
        value = i32(x[i]) * 70000 if isinstance(x, lang.Tile) else x[i] * 70000
        if i == 3:
            value = lang.f16(x[i]) if isinstance(x, lang.Tile) else x[i]
        x[i] = value


def a_long_chain_of_integers(x):
    state = int(x[0])
    for term in tuple(range(300)):
        state = (state * 3 + term) % 1001
    x[0] = state


def an_empty_product(x):
    square = x.reshape(-1, 2)
    square[:] = square[:, :0] @ square[:0] + len(x)


@pytest.mark.parametrize(
    "function", [values_in_containers, an_integer_or_a_half, a_long_chain_of_integers, an_empty_product]
)
def test_a_kernel_keeps_values_as_numpy_does(function):
    expected, x = np.tile(np.arange(1, 5, dtype=np.float32), (2, 1))
    function(expected)
    lang.kernel(function)(x)
    np.testing.assert_array_equal(x, expected)


def test_named_tuples_with_equal_items_are_different_constants():
    @lang.kernel
    def first(out, pair):
        out[0] = pair.first

    for pair in (Pair(1, 2), namedtuple("Swapped", "second first")(1, 2)):
        first(out := np.zeros(1), pair)
        assert out[0] == pair.first


def test_a_symbolic_size_can_be_taken_and_asserted_on():
    @lang.kernel
    def count(x: f32[lang.size("n")]):
        assert x.shape == x[:].shape and len(x) >= 0
        x[:] = len(x)

    count(x := whole(5))
    np.testing.assert_array_equal(x, [5] * 5)


@EVERYWHERE
def test_a_thread_can_reduce_a_tile_inside_an_expression(where):
    @lang.kernel
    def add_total(x, out):
        for thread in lang.threads(8):
            out[thread] = x[thread] + x.sum()

    run(add_total, where, x := whole(8), out := np.empty(8, np.float32))
    np.testing.assert_array_equal(out, x + x.sum())


@EVERYWHERE
def test_a_transposed_tile_can_be_mapped_again(where):
    @lang.kernel
    def transposed(x, out, bias: f32[4] = None):
        doubled = x.map(spatial(4, 4)) * 2
        out[:] = doubled.T.map(repeat(2, 1).spatial(2, 4)) + (0 if bias is None else bias)

    run(transposed, where, x := whole(4, 4), out := np.empty((4, 4), np.float32))
    np.testing.assert_array_equal(out, 2 * x.T)


def test_symbolic_sizes_can_be_flattened_and_reversed():
    m, n = lang.size("m"), lang.size("n")

    @lang.kernel
    def backwards(x: f32[m, n], out: f32[m * n]):
        out[:] = x[::-1].reshape(-1)

    backwards(x := whole(3, 5), out := np.empty(15, np.float32))
    np.testing.assert_array_equal(out, x[::-1].ravel())


def test_a_kernel_in_a_function_takes_a_comparison():
    @lang.kernel
    def negate(holds, out):
        out[:] = ~holds

    @lang.function
    def not_positive(x):
        negate(x > 0, out := lang.empty(x.shape))
        return out

    np.testing.assert_array_equal(not_positive(whole(9)), whole(9) <= 0)


@pytest.mark.parametrize(
    ("limited", "is_proved"),
    [
        (lambda at: lang.minimum(lang.maximum(at, 0), 3), True),
        (lambda at: lang.where((at >= 0) & (at < 4), lang.i64(at), 0), True),
        (lambda at: at % 4, True),
        (lambda at: at & 3, True),
        (lambda at: lang.minimum(at, 3), False),
        (lambda at: at % 5, False),
        (lambda at: at & -4, False),
    ],
)
def test_an_export_takes_narrow_indices_that_are_kept_inside(limited, is_proved, tmp_path):
    def gather(x):
        return lang.compute(4, lambda i: x[limited(i32(x[i]))])

    with nullcontext() if is_proved else pytest.raises(bl.BitlatheError, match="not proved to be in bounds"):
        assert bl.export(gather, [whole(4)], tmp_path / "gather").object.exists()


def test_the_public_surface_of_the_language():
    def public(value):
        return " ".join(sorted(name for name in dir(value) if not name.startswith("_")))

    steps = "block bind fission fuse lift parallel pipeline reorder replace split stage tile unroll vectorize"
    assert " ".join(sorted(lang.__all__)) == (
        "Layout Procedure Schedule Tile arange atomic_add atomic_cas atomic_exchange atomic_max atomic_min barrier "
        "bf16 boolean ceil ceil_div compute cos dot empty erf exp exp2 f16 f32 f64 f8e4m3 f8e5m2 floor full function "
        "i16 i32 i64 i8 instruction kernel load log log2 max maximum min minimum parallel popcount program_id random "
        "random_bits random_normal registers repeat round rsqrt scan shared shuffle sin size sort spatial sqrt store "
        "sum tanh threads u16 u32 u8 unrolled where zeros"
    )
    assert public(lang.Layout) == "on repeat shape spatial workers"
    assert (
        public(lang.Tile)
        == "T argmax argmin argsort bitcast convert cumsum dtype flatten map max mean min ndim pad reshape shape size "
        "sum swapaxes transpose var"
    )
    assert public(lang.Procedure).split() == sorted(f"{steps} apply emit interpret loops schedule".split())
    assert public(lang.Schedule).split() == sorted(
        f"{steps} automatic convolution edited from_json hbl mip to_json".split()
    )
    assert {public(scale), public(gather_and_convolve)} == {"backward interpret procedure", "interpret procedure"}
