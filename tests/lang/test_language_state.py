"""Python's own state: a run-time loop or branch may not change it, and compiled code never outlasts a change to it."""

import array
import collections
import ctypes
import enum
import functools
import io
import itertools
import mmap
import os
import random
import threading
import types
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe import lang

COUNT, SCALE = 0, 1.0


class Plain:
    shared = 0

    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Hidden(Plain):
    def __getstate__(self):
        return None


def incremented(holder, name="value"):
    setattr(holder, name, getattr(holder, name, 0) + 1)
    return getattr(holder, name)


def count_globally():
    global COUNT
    COUNT += 1
    return COUNT


def count_in_a_cell():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def count_in_a_default(seen=[]):  # noqa: B006
    seen.append(0)
    return len(seen)


def draw_after_importing():
    import random

    return random.random()


def signs():
    while True:
        yield 1
        yield -1


def acting(state, action):
    return lambda: action(state)


# Each makes a function that changes some state and returns a number.
EFFECTS = {
    "list": lambda: acting([1, 2], lambda x: x.reverse() or x[0]),
    "signed zeros": lambda: acting([0.0, -0.0], lambda x: x.reverse() or x[0]),
    "deque": lambda: acting(collections.deque([1, 2]), lambda x: x.rotate() or x[0]),
    "dict": lambda: acting({"a": 0}, lambda x: x.update(a=x["a"] + 1) or x["a"]),
    "order of keys": lambda: acting(collections.OrderedDict(a=1, b=2), lambda x: x.move_to_end("a") or 1),
    "defaultdict": lambda: acting(collections.defaultdict(int), lambda x: x[len(x)]),
    "set": lambda: {1, 2, 3}.pop,
    "bytearray": lambda: bytearray(b"abc").pop,
    "array.array": lambda: array.array("i", [1, 2]).pop,
    "ctypes array": lambda: acting((ctypes.c_int * 2)(), lambda x: x.__setitem__(0, x[0] + 1) or x[0]),
    "mapped memory": lambda: acting(mmap.mmap(-1, 1), lambda x: x.__setitem__(0, x[0] + 1) or x[0]),
    "iterator": lambda: acting(iter(range(9)), next),
    "iterator of a dict": lambda: acting(iter({1: 0, 2: 0}), next),
    "iterator's method": lambda: iter([1, 1, 2]).__next__,
    "map": lambda: acting(map(abs, [1, 1, 2]), next),
    "count": lambda: functools.partial(next, itertools.count()),
    "cycle": lambda: acting(itertools.cycle([1, 2]), next),
    "generator": lambda: acting(signs(), next),
    "started generator": lambda: acting(next(x for x in [(n for n in (1, 1, 2))] if next(x)), next),
    "flat iterator": lambda: acting(np.arange(9).flat, next),
    "stream": lambda: acting(io.StringIO("123"), lambda x: int(x.read(1))),
    "attribute": lambda: acting(Plain(inner=Plain()), lambda x: incremented(x.inner)),
    "slot": lambda: acting(Slotted(0), incremented),
    "attribute that is not pickled": lambda: acting(Hidden(), incremented),
    "namespace": lambda: acting(types.SimpleNamespace(), incremented),
    "thread's attribute": lambda: acting(threading.local(), incremented),
    "class attribute": lambda: acting(Plain(), lambda x: incremented(type(x), "shared")),
    "function attribute": lambda: acting(lambda: 0, incremented),
    "module attribute": lambda: acting(types.ModuleType("settings"), incremented),
    "context variable": lambda: acting(ContextVar("count"), lambda x: x.set(x.get(0) + 1) and 1),
    "global": lambda: count_globally,
    "nonlocal": count_in_a_cell,
    "default argument": lambda: count_in_a_default,
    "NumPy array": lambda: acting(np.zeros(4)[::2], lambda x: np.add(x, 1, out=x)[0]),
    "tensor": lambda: acting(torch.zeros(2), lambda x: x.data.add_(1)[0].item()),
    "Random": lambda: random.Random(0).random,
    "Generator": lambda: np.random.default_rng(0).normal,
    "random": lambda: lambda: random.uniform(0, 1),
    "random, imported inside": lambda: draw_after_importing,
    "np.random": lambda: lambda: np.random.rand(),
    "torch.rand": lambda: lambda: torch.rand(()).item(),
}


@lang.kernel
def in_a_loop(x, effect):
    for i in range(4):
        x[i] += effect()


@pytest.mark.parametrize("name", EFFECTS)
def test_a_loop_may_not_change_any_kind_of_state(name):
    with pytest.raises(bl.BitlatheError, match=r"(?s)cannot change as the kernel runs.*for i in .*\+= effect\(\)"):
        in_a_loop.procedure(lang.f32[4], EFFECTS[name]())


def in_a_while(x, effect):
    while x[0] < 3:
        x[0] += effect()


def in_the_test_of_a_while(x, effect):
    while x[:2].sum() < effect():
        x[0] += 1


def in_both_arms(x, effect):
    if x[0] > 0:
        effect()
    else:
        effect()


def in_a_choice(x, effect):
    x[0] = effect() if x[1] > 0 else 0


def after_and(x, effect):
    x[0] = x[1] > 0 and effect()


def after_a_return(x, effect):
    if x[0] > 0:
        return
    effect()


def in_a_loop_that_is_read_twice(x, effect):
    total = 0
    for i in range(4):
        total = total + effect() * x[i]


def in_threads(x, effect):
    for thread in lang.threads(4):
        x[thread] = effect()


def in_a_term(x, effect):
    x[0] = lang.sum(4, lambda i: x[i] * effect())


def in_a_grid(x, effect):
    x[lang.program_id()] = effect()


def in_a_compute(x, effect):
    return lang.compute(4, lambda i: x[i] * effect())


KERNELS = (
    in_a_while,
    in_the_test_of_a_while,
    in_both_arms,
    in_a_choice,
    after_and,
    after_a_return,
    in_threads,
    in_a_term,
)


@pytest.mark.parametrize(
    "compiled",
    [
        *map(lang.kernel, (*KERNELS, in_a_loop_that_is_read_twice)),
        lang.kernel(in_a_grid)[4],
        lang.function(in_a_compute),
    ],
    ids=lambda compiled: compiled.__name__,
)
def test_nothing_that_is_decided_at_run_time_may_change_state(compiled):
    with pytest.raises(bl.BitlatheError, match=r"(?s)cannot change as the kernel runs.*test_language_state\.py"):
        compiled.procedure(lang.f32[4], EFFECTS["list"]())  # Twice is the same as never.


class Filter:
    @functools.cached_property  # noqa: TID251
    def taps(self):
        return 1, 2


def objects_of_one_iteration(x):
    stack, smooth, total = [1.0], Filter(), 0.0
    scaled = lambda value: value * total  # noqa: E731
    for i in range(4):
        terms, taps, state = collections.deque(), iter(smooth.taps), {"sum": 0}
        terms.extend((x[i] * next(taps), x[i] * next(taps)))
        for term in terms:
            state["sum"] += term
        stack.append(2.0)
        total += stack.pop()
        x[i] = scaled(state["sum"]) + np.random.default_rng(0).integers(9)


def effects_while_compiling(x):
    values, taps = [], iter((1, 2, 3))
    values.append(x[0])
    alias = values
    for tap in (4, 5):
        alias.append(tap)
    x[0] = 0 < next(taps) < 2
    x[1] = sum(values) + next(taps)
    count = count_globally()
    x[2] = COUNT - count


@pytest.mark.parametrize("function", [objects_of_one_iteration, effects_while_compiling])
def test_other_effects_are_as_in_python(function):
    expected, x = np.tile(np.arange(1, 5, dtype=np.float32), (2, 1))
    function(expected)
    lang.kernel(function)(x)
    np.testing.assert_array_equal(x, expected)


@lang.kernel
def fill(out, source):
    out[0] = source()


@lang.function
def filled(out, source):
    return out * 0 + source()


def from_the_kernel(source):
    fill.interpret(out := np.zeros(1), source)
    return out[0]


def from_the_function(source):
    return filled(np.zeros(1, np.float32), source)[0]


def read_scale():
    return SCALE


@pytest.mark.parametrize("run", [from_the_kernel, from_the_function])
def test_a_change_to_anything_that_was_read_is_seen(run, monkeypatch):
    deep, slotted, table, tensor = Plain(inner=Plain(items=[{"a": 1}])), Slotted(1), np.ones((3, 3)), torch.ones(2)
    layer, settings = torch.nn.Linear(1, 1), types.ModuleType("settings")
    mapped, cell = mmap.mmap(-1, 1), [1]
    ufunc = np.frompyfunc(lambda x: x * cell[0], 1, 1)
    settings.value, layer.bias.data[0] = 1, 1
    monkeypatch.setattr(Plain, "shared", 1)
    monkeypatch.setenv("TEST_SCALE", "1")
    for source, change in [
        (lambda: deep.inner.items[0]["a"], lambda: deep.inner.items[0].update(a=2)),
        (lambda: slotted.value, lambda: incremented(slotted)),
        (lambda: deep.shared, lambda: incremented(Plain, "shared")),
        (lambda: settings.value, lambda: incremented(settings)),
        (lambda: table.T[2, 1], lambda: table[1].fill(2)),
        (lambda: tensor[1].item(), lambda: tensor.numpy().fill(2)),
        (lambda: layer.bias.item(), lambda: layer.bias.data.fill_(2)),
        (lambda: mapped[0] + 1, lambda: mapped.write_byte(1)),
        (lambda: ufunc(1), lambda: cell.insert(0, 2)),
        (lambda: read_scale(), lambda: monkeypatch.setitem(globals(), "SCALE", 2.0)),
        (lambda: read_scale() / 2, lambda: monkeypatch.setitem(globals(), "read_scale", lambda: 4)),
        (lambda: int(os.getenv("TEST_SCALE")), lambda: monkeypatch.setenv("TEST_SCALE", "2")),
    ]:
        assert run(source) == 1
        change()
        assert run(source) == 2
    counting = EFFECTS["nonlocal"]()
    assert [run(counting) for _ in range(3)] == [1, 2, 3]


@dataclass(frozen=True)
class Config:
    value: object

    def __call__(self):
        return [*map(repr, EQUALS)].index(repr(self.value))


EQUALS = (1, 1.0, True, np.float32(1), np.int8(1), 0.0, -0.0, (2,), (2.0,), frozenset([2]), frozenset([2.0]))


def test_equal_constants_of_other_types_or_signs_are_told_apart():
    assert [from_the_kernel(Config(value)) for value in EQUALS] == [*range(len(EQUALS))]


def test_a_function_sees_its_captured_arrays_and_what_its_kernels_read():
    weights, settings = np.ones(4, np.float32), Plain(offset=0)

    @lang.kernel
    def shift(x, out):
        out[:] = x + settings.offset

    @lang.function
    def layer(x):
        shift(x * weights, out := lang.empty(4))
        return out

    x = np.arange(4, dtype=np.float32)
    procedure = layer.procedure(x)
    for weights[3], settings.offset in [(1, 0), (5, 0), (5, 7)]:
        np.testing.assert_array_equal(layer(x), x * weights + settings.offset)
    with pytest.raises(bl.BitlatheError, match=r"made for another settings\.offset"):
        procedure(x)


class Mode(enum.Enum):
    FAST = 1


def test_nothing_is_traced_again_while_what_it_reads_is_the_same():
    traces, settings = [], Plain(scale=2, table=np.ones(9), steps=0)

    @lang.kernel
    def scale(x, config, layout, mode, activation):
        traces.append(config)
        x[:] = activation(x) * settings.scale * settings.table[0] * config.value * mode.value

    for settings.steps, settings.scale in enumerate([2, 2, 3, 2]):
        scale.procedure(lang.f32[4], Config(float("1")), lang.spatial(4), Mode.FAST, lambda x: lang.exp(x))
    assert len(traces) == 2


def test_a_repeated_call_sees_new_arrays_and_new_state():
    settings = {"scale": 2}
    scaled = lang.function(lambda x, y: x * settings["scale"] - y + np.arange(4, dtype=np.float32))
    for step, scale in enumerate((2, 2, 2, 3, 3, 2)):
        settings["scale"], (x, y) = scale, np.arange(8, dtype=np.float32).reshape(2, 4) + step
        np.testing.assert_array_equal(scaled(x, y), x * scale - y + np.arange(4))
        np.testing.assert_array_equal(scaled(y, y), y * scale - y + np.arange(4))
    assert len(scaled._repeats._calls) == 2
