"""A mistake in a kernel is an error that shows the line at fault, which each case marks."""

import inspect
import re
from functools import cache

import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from bitlathe.lang import repeat, spatial
from tests.support.arrays import guarded
from tests.support.commands import python
from tests.support.gpus import NEWEST

MISTAKES = {}


def mistake(message, where=None):
    return lambda function: MISTAKES.setdefault(function.__name__, (function, message, where))


@mistake("`try` is not supported")
def a_try(x):
    try:  # here
        x[0, 0] = 1
    finally:
        pass


@mistake("`break` is not supported")
def a_break(x):
    for i in range(8):
        if x[i, 0] > 0:
            break  # here


@mistake("`return` inside a loop")
def a_return(x):
    for i in range(8):
        if x[i, 0] > 0:
            return  # here


@mistake("Python needs a constant here")
def a_python_function(x):
    x[0, 0] = np.float32(x[0, 1])  # here


@mistake("sums is a list, which cannot change as the kernel runs")
def a_list_of_sums(x):
    sums = [0.0, 0.0]
    for i in range(8):
        sums[0] += x[i, 0]  # here


@cache
def one_tile():
    return lang.registers(8)


@mistake("from inside a loop or a branch that has ended")
def an_escape(x):
    for i in range(8):
        one_tile()[i] = x[0, i]
    x[0, 0] = one_tile()[0]  # here


@mistake("seen is a dict, which cannot change")
def a_list_in_a_dict(x):
    seen = {"rows": []}
    for i in range(8):
        x[i, 1] = 0
        seen["rows"].append(i)  # here
    x[0, 0] = seen["rows"][0]


@mistake("parts is a list, which cannot change")
def a_list_that_grows(x):
    parts = [1.0]
    if x[0, 0] > 5:  # here
        parts.append(2.0)
    x[0, 0] = sum(parts)


def swap(x):
    first = x[0, 0]
    x[0, 0] = x[0, 1]
    x[0, 1] = first


@mistake("read from x, which has been written since")
def a_plain_function_that_keeps_a_value(x):
    swap(x)  # here


@mistake("read from x, which has been written since")
def a_kept_value_in_the_next_trip(x):
    kept = []
    kept.append(x[0, 0])
    for i in range(8):
        x[1, i] = kept[0]  # here
        x[0, 0] = i


@mistake("read from total, which has been written since")
def a_kept_variable(x):
    total = 0.0
    for i in range(8):
        kept = []
        kept.append(total)
        total += x[0, i]
        x[1, i] = kept[0]  # here


@mistake("nest too deeply")
def an_endless_expression(x):
    x[0, 0] = sum(x[1, i % 8] * i for i in range(2000))  # here


@mistake("last has no one value here")
def a_name_from_one_arm(x):
    if x[0, 0] > 0:
        last = 1
    x[0, 1] = last  # here


@mistake("NameError: name 'y' is not defined")
def a_typo(x):
    x[0, 0] = y  # here  # noqa: F821


@mistake("not one truth value")
def a_branch_on_a_block(x):
    if x[0] > 0:  # here
        x[0] = 0


@mistake(r"\[8\] and \[4\] do not broadcast")
def unequal_shapes(x):
    x[0] = x[1] + x[2, :4]  # here


@mistake(r"a layout of \[8, 4\] does not cover a tile of \[8, 8\]")
def a_short_layout(x):
    for _ in lang.threads(16):
        x[:] = x.map(repeat(2, 1).spatial(4, 4)) + 1  # here


@mistake("64 workers, but there are 32 threads, so it does not cover its tile")
def too_few_threads(x):
    for thread in lang.threads(32):
        for i, j in spatial(8, 8).on(thread):  # here
            x[i, j] = 0


@mistake("may not hold that element")
def another_threads_register(x):
    for thread in lang.threads(8):
        own = x[0].map(spatial(8)) + 1
        x[1, thread] = own[7 - thread]  # here


@mistake(r"x\[i \+ 1, 0\] is outside its shape \[8, 8\] at i=7")
def one_too_far(x):
    for i in range(8):
        x[i, 1] = x[i + 1, 0]  # here


@mistake("is outside its shape")
def past_a_slice(x):
    left = x[0, :4]
    for i in range(5):
        left[i] = 0  # here


@mistake("is outside its shape")
def a_missing_mask(x):
    for start in lang.parallel(0, 8, 3):
        x[0, start + lang.arange(3)] = 1  # here


@mistake("is outside its shape")
def always_outside(x):
    for i in range(8):
        if x[i, 0] > 99:
            x[i + 8, 0] = 0  # here


@mistake("went out of bounds")
def outside_by_data(x):
    for i in range(8):
        x[int(x[i, 0]) * 100000, 1] = 0  # here


@mistake("went out of bounds", NEWEST)
def a_block_outside_by_data(x):
    rows = int(x[:, 0]) - 9
    x[1] = x[rows, 2]  # here


@mistake("needs 262,144 bytes of shared memory.* large takes the most", NEWEST)
def too_much_shared_memory(x):
    large = lang.shared((256, 256))  # here
    large[:8, :8] = x
    x[:] = large[:8, :8].T


@mistake(r"the same element. Threads run side by side.*barrier")
def a_missing_barrier(x):
    tile = lang.shared(8)
    for thread in lang.threads(8):
        tile[thread] = x[0, thread]
        x[1, thread] = tile[7 - thread]  # here


@mistake("not every thread may come to the barrier")
def a_barrier_for_some(x):
    for thread in lang.threads(8):
        limit = x[0, thread]
        if limit < 4:  # here
            lang.barrier()


@mistake("Programs run side by side")
def a_sum_across_programs(x):
    for i in lang.parallel(8):
        x[0, 0] += x[i, 1]  # here


@mistake("written at i=1 and written at i=0, which run side by side", "interpreter")
def a_race_by_data(x):
    for i in lang.parallel(8):
        x[int(x[i, 0]), 1] = i  # here


@mistake("is read before it is written", "interpreter")
def an_undefined_tile(x):
    tile = lang.shared(8)
    x[0] = tile + 1  # here


@mistake("Unroll less")
def endless_unrolling(x):
    for i in lang.unrolled(10**9):  # here
        x[0, 0] += i


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_shown_at_its_line(name):
    function, message, where = MISTAKES[name]
    lines, first = inspect.getsourcelines(function)
    number, line = next((number, line) for number, line in enumerate(lines, first) if "# here" in line)
    x = guarded(np.ones((8, 8), np.float32))
    with pytest.raises(bl.BitlatheError, match=re.compile(message, re.DOTALL)) as caught:
        lang.kernel(function).interpret(x) if where == "interpreter" else lang.kernel(function)(x, target=where)
    assert f"test_language_errors.py:{number}: {line.strip()}" in str(caught.value)


def test_a_compute_that_is_out_of_bounds_is_shown_at_its_line():
    @lang.function
    def shifted(x):
        return lang.compute(x.shape, lambda i: x[i + 1] - x[i])

    with pytest.raises(bl.BitlatheError, match=r"outside its shape \[5\] at i=4.*\n.*lambda i: x\[i \+ 1\]"):
        shifted(np.ones(5, np.float32))


@lang.kernel
def copy(x, out, step=1):
    out[:] = x * step


def test_arguments_are_checked_before_any_is_written():
    x = np.arange(8, dtype=np.float32)
    for arguments, message in [
        ((x[:4], x[2:6]), "writes out, which overlaps x"),
        ((x, np.broadcast_to(x[:1], 8)), "read-only"),
        ((x, np.lib.stride_tricks.as_strided(x.copy(), (8,), (0,))), "may overlap each other"),
        ((x, x.astype(">f4")), "read-only or unaligned"),
        ((x, [0.0] * 8), "out holds a list"),
        ((x,), r"takes \(x, out, step\)"),
    ]:
        with pytest.raises(bl.BitlatheError, match=message):
            copy(*arguments)
    with pytest.raises(bl.BitlatheError, match="made for another step"):
        copy.procedure(x, x.copy())(x, x.copy(), step=2)
    with pytest.raises(bl.BitlatheError, match="made with out as one of its other arrays"):
        copy.procedure(x, x)(x, x.copy())
    with pytest.raises(bl.BitlatheError, match=r"must be a whole array from lang\.empty"):
        lang.function(lambda a: copy(a + 1, a))(x)
    np.testing.assert_array_equal(x, np.arange(8))


def test_a_procedure_made_for_one_array_twice_takes_no_two_in_a_function():
    @lang.kernel
    def difference(x, target, out):
        out[:] = x - target

    x = np.ones(4, np.float32)
    procedure = difference.procedure(x, x, x.copy())
    with pytest.raises(bl.BitlatheError, match="made with target as one of its other arrays"):
        lang.function(lambda a: procedure(a, a * 2, lang.empty(4)))(x)
    with pytest.raises(bl.BitlatheError, match="Give its own target by position"):
        difference(x, target=x, out=x.copy())


def test_a_loaded_index_into_a_computed_array_is_checked_in_plain_loops():
    @lang.function
    def evens(at):
        table = lang.compute(6, lambda i: 2 * i)
        return lang.compute(2, lambda i: table[at[i]])

    at = np.array([0, 9])
    for run in (evens.interpret, evens.procedure(at)):
        with pytest.raises(bl.BitlatheError, match="out of bounds"):
            run(at)


def test_a_kernel_with_no_source_says_so():
    result = python("from bitlathe import lang\n@lang.kernel\ndef f(x):\n    x[0] = 1")
    assert "the source of f cannot be read. Put it in a file or a notebook." in result.stderr
