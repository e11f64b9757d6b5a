"""Stores and updates through indices that repeat, against NumPy."""

import operator

import numpy as np
import pytest

from bitlathe import lang
from bitlathe.lang import f32, i32, i64
from tests.support.gpus import NEWEST

EVERYWHERE = pytest.mark.parametrize("where", ["interpreter", None, NEWEST])
IDS, VALUES = np.random.default_rng(0).integers([[0], [1]], [[8], [4]], (2, 64)).astype(np.int32)


def result_of(kernel, where, *constants):
    out = np.arange(100, 108, dtype=np.int32)
    arguments = IDS, VALUES, out, *constants
    kernel.interpret(*arguments) if where == "interpreter" else kernel(*arguments, target=where)
    return out


def updated(ufunc=np.add, ids=IDS, values=VALUES):
    ufunc.at(out := np.arange(100, 108, dtype=np.int32), ids, values)
    return out


def a_block(ids, values, out):
    out[ids[:]] += values


def a_named_block_of_two_axes(ids, values, out):
    square = ids.reshape(8, 8) + 0
    out[square] += values.reshape(8, 8) * 1


def a_block_with_a_layout(ids, values, out):
    out[ids[:]] += values.map(lang.repeat(2).spatial(32)) * 1


def a_layout_in_threads(ids, values, out):
    for _ in lang.threads(32):
        out[ids[:]] += values.map(lang.repeat(2).spatial(32))


def in_a_plain_function(ids, values, out):
    a_block(ids, values, out)


def in_threads(ids, values, out):
    for thread in lang.threads(64):
        out[ids[thread]] += values[thread]


def in_programs(ids, values, out):
    for row in lang.parallel(8):
        for column in lang.parallel(8):
            at = ids[8 * row + column]
            before = out[at]
            out[at] = before + values[8 * row + column]


def blocks_in_programs(ids, values, out):
    for start in lang.parallel(0, 64, 16):
        out[ids[start : start + 16]] += values[start : start + 16]


def by_way_of_shared_memory(ids, values, out):
    counts = lang.shared(8, i32)
    counts[:] = 0
    for thread in lang.threads(64):
        value = values[thread]
        lang.barrier()
        counts[ids[thread]] += value
    out += counts


BLOCKS = (a_block, a_named_block_of_two_axes, a_block_with_a_layout, a_layout_in_threads, in_a_plain_function)


@EVERYWHERE
@pytest.mark.parametrize("function", [*BLOCKS, in_threads, in_programs, blocks_in_programs, by_way_of_shared_memory])
def test_every_update_counts(function, where):
    np.testing.assert_array_equal(result_of(lang.kernel(function), where), updated())


@lang.kernel
def with_operator(ids, values, out, update):
    key = ids[:]
    out[key] = update(out[key], values)


@pytest.mark.parametrize(
    ("update", "ufunc"),
    [
        (operator.isub, np.subtract),
        (operator.imul, np.multiply),
        (operator.ifloordiv, np.floor_divide),
        (operator.ixor, np.bitwise_xor),
        (operator.ilshift, np.left_shift),
    ],
)
def test_every_operator_accumulates(update, ufunc):
    np.testing.assert_array_equal(result_of(with_operator, None, update), updated(ufunc))


@EVERYWHERE
def test_an_update_reads_its_operand_first_and_takes_computed_indices(where):
    @lang.kernel
    def squares(ids, values, out):
        at = lang.arange(64) * lang.arange(64) % 8
        out[at] += out[at]

    at = np.arange(64) ** 2 % 8
    np.testing.assert_array_equal(result_of(squares, where), updated(ids=at, values=100 + at))


def assignments(ids, values, out):
    out[ids[:]] = out[ids[:]] + 1
    out[ids[:6]] = out[ids[:6]] * values[:6]
    out[ids[8:12]] = values[8:12]
    double(out[2:6])


def double(view):
    view *= 2
    view[1:] -= view[:-1]


@EVERYWHERE
def test_an_assignment_reads_first_and_keeps_the_last_value(where):
    assignments(IDS, VALUES, expected := np.arange(100, 108, dtype=np.int32))
    np.testing.assert_array_equal(result_of(lang.kernel(assignments), where), expected)


def test_places_that_are_distinct_stay_parallel():
    @lang.kernel
    def distinct(ids, x, out, offset: i64):
        for program in lang.parallel(4):
            x[offset + 8 * program + lang.arange(8)] += 1
            out[ids[program]] = 0

    printed = str(distinct.procedure(i32[4], f32[64], f32[8]))
    assert "parallel(4)" in printed
    assert "block(8)" in printed
