import re

import ml_dtypes
import numpy as np
import pytest

from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import llvm_module
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Load, Op, iota, lift
from bitlathe.ir.functions import flushed_exp
from bitlathe.ir.stmt import Store
from bitlathe.ir.types import bf16, boolean, f16, f32, i64
from bitlathe.ir.walk import masked, substitute
from bitlathe.targets.host import host
from tests.support.arrays import normal
from tests.support.commands import python
from tests.support.indices import FREE, SMALL, indices
from tests.support.kernels import run_interpreted, run_native
from tests.support.sampling import for_all


def mapped(function, values, source, result, target):
    k, count = Builder(), len(values) // 16
    x, y = array("x", source, len(values)), array("y", result, len(values))
    for i in k.serial(count):
        k.store(y[i * 16 + iota(16)], function(x[i * 16 + iota(16)]))
    return run_native(k.kernel("map"), {x: values, y: np.zeros(len(values), result.numpy)}, target)[y]


def assert_same_bits(actual, expected):
    nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), nan)
    np.testing.assert_array_equal(actual[~nan].view(np.uint8), expected[~nan].view(np.uint8))


@pytest.mark.parametrize(("dtype", "numpy"), [(f16, np.float16), (bf16, ml_dtypes.bfloat16)], ids=str)
@np.errstate(all="ignore")
def test_16_bit_floats_convert_as_numpy_does(dtype, numpy, target):
    every = np.arange(1 << 16, dtype=np.uint16).view(numpy)
    wide = every.astype(np.float32)
    assert_same_bits(mapped(lambda x: x.cast(f32), every, dtype, f32, target), wide)
    ties = ((wide.astype(float) + np.roll(wide, -1)) / 2).astype(np.float32)
    random = np.random.default_rng(0).integers(1 << 32, size=1 << 16, dtype=np.uint32).view(np.float32)
    edge = np.linspace(65500, 65540, 80, dtype=np.float32)
    values = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), random, edge])
    assert_same_bits(mapped(lambda x: x.cast(dtype), values, f32, dtype, target), values.astype(numpy))


def test_the_flushed_exp_is_within_two_units_in_the_last_place(target):
    x = np.linspace(-86.5, 88.7, 1 << 18, dtype=np.float32)
    exact = np.exp(x.astype(float)).astype(np.float32)
    np.testing.assert_array_max_ulp(mapped(flushed_exp, x, f32, f32, target), exact, 2)
    edges = np.array([0, -np.inf, -1e30, -200, 89, 1e30, np.inf, np.nan] * 2, np.float32)
    np.testing.assert_array_equal(
        mapped(flushed_exp, edges, f32, f32, target)[:8], [1, 0, 0, 0, np.inf, np.inf, np.inf, np.nan]
    )


@for_all(indices, examples=60)
def test_compiled_indices_agree_with_the_interpreter(index):
    k, y, table = Builder(), array("y", i64, 40, 4, 4), array("table", i64, 37)
    for free in k.serial(40):
        for small in k.unrolled(4):
            value = substitute(index, {FREE: free - 20, SMALL: small})
            k.store(y[free, small, iota(4)], value + table[value % 37])
    kernel, arrays = k.kernel("index"), {y: np.zeros((40, 4, 4), np.int64), table: np.arange(37) * 1000}
    np.testing.assert_array_equal(run_native(kernel, arrays)[y], run_interpreted(kernel, arrays)[y])


def test_a_masked_lane_does_not_divide_by_zero():
    k, x, valid = Builder(), array("x", i64, 3), iota(4) < 3
    k.add(masked(Store(x[iota(4)], -20 // x[iota(4)]), valid))
    assert run_native(k.kernel("divide"), {x: np.array([3, -7, 20])})[x].tolist() == [-7, 2, -1]


def test_a_load_after_a_store_sees_it():
    k, x = Builder(), array("x", f32, 8)
    for i in k.unrolled(7):
        k.store(x[i + 1], x[i] + x[0])
        k.store(x[0], x[0] * 2)
    kernel, arrays = k.kernel("chain"), {x: normal(8)}
    np.testing.assert_array_equal(run_native(kernel, arrays)[x], run_interpreted(kernel, arrays)[x])


def test_every_pass_can_be_dumped(tmp_path):
    code = "import bitlathe as bl; bl.linear([[1.0] * 32], bl.quantize([[1.0] * 32], 'int4_g32'))"
    assert python(code, BITLATHE_DUMP=str(tmp_path)).returncode == 0
    (kernel,) = tmp_path.glob("contraction-*")
    stages = [
        "built",
        "expand-atomics",
        "expand-math",
        "expand-casts",
        "expand-lookups",
        "flatten",
        "simplify",
        "llvm",
        "assembly",
    ]
    assert [path.stem[3:] for path in sorted(kernel.iterdir())] == stages
    assert "in unrolled(" in (kernel / "06-simplify.txt").read_text()
    assert "reduce_add(" in (tmp_path / "graph-linear" / "01-fused.txt").read_text()


def test_a_loaded_index_leaves_a_loop_only_if_that_cannot_change_it_and_is_entered():
    k, index, x, y = Builder(), array("index", i64, 3), array("x", i64, 4, 4), array("y", i64, 3)
    for at, (extent, place) in enumerate([(4, 0), (index[2], index[1] * 2**40), (4, 1)]):
        total, place = k.variable("total", lift(0)), k.let("place", place)
        for i in k.serial(extent):  # The second is empty, and its index is nowhere.
            k.store(total, x[index[place], i], Op.ADD)
            if at == 2:
                k.store(index[1], i)
        k.store(y[at], total)
    kernel, values = k.kernel("sums"), np.arange(16).reshape(4, 4)
    result = run_native(kernel, {index: np.array([2, 3, 0]), x: values, y: np.zeros(3, int)})[y]
    assert result.tolist() == [values[2].sum(), 0, values[[3, 0, 1, 2], range(4)].sum()]
    text, _ = llvm_module(kernel, host(), Dump("sums"))
    assert ["load" in block.split("br ")[0] for block in re.split(r"entered\d+:", text)[1:]] == [True, True, False]


@pytest.mark.parametrize(("lanes", "count"), [(32, 1), (32, 3), (32, 17), (32, 19), (64, 35)])
def test_a_mask_that_is_partly_constant_reads_no_other_lane(lanes, count, target):
    k, x, wanted = Builder(), array("x", f32, count), array("wanted", boolean, lanes)
    y, loaded = array("y", f32, 3, 3, lanes), k.let("loaded", wanted[iota(lanes)])
    for i in k.serial(3):
        parts = loaded, iota(lanes) < count, i < 2
        for turn in range(3):
            first, second, third = parts[turn:] + parts[:turn]
            k.store(y[turn, i, iota(lanes)], Load(x, (iota(lanes),), first & second & third))
    arrays = {x: normal(count), wanted: np.arange(lanes) % 5 != 1, y: np.ones(y.extents, np.float32)}
    np.testing.assert_array_equal(
        run_native(k.kernel("masks"), arrays, target)[y], run_interpreted(k.kernel("masks"), arrays)[y]
    )
