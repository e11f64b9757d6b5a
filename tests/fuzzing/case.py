"""One case: a graph, its inputs, a target and a way to compile. Its seed decides all of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log2, prod
from random import Random

import numpy as np

from bitlathe.formats.format import Format
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Const, Size, lift
from bitlathe.ir.printer import show
from bitlathe.ir.types import boolean, f32
from bitlathe.runtime.sizes import evaluate, shape_of
from bitlathe.targets.cpu import Caches, Cpu
from bitlathe.targets.host import CPUS, find_target
from bitlathe.targets.nvidia import Gpu

_FAMILIES = [*{family.name: name for name, (family, _) in CPUS.items()}.values()]
_SMALL_CACHES = Caches((4, 16, 64))  # So that small arrays are cut into tiles, as large ones are.
_SMALL = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9)
_LARGE = (12, 15, 16, 16, 17, 23, 24, 31, 32, 32, 33, 40, 48, 63, 64, 64, 65, 96, 100, 128, 130, 257, 300, 520, 2100)
_SPECIALS = (np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-40)
# Whole numbers that each format holds exactly, times any power of two and in any groups.
_EXACT_WEIGHTS = {
    **dict.fromkeys(("int8", "q8_0"), (-127, 0, 127)),
    **dict.fromkeys(("f16", "bf16"), range(-255, 256)),
    "uint8_g16": (0, 255),
    "q5_1": (0, 0, 31),
}
_LAYERS_ACTIVATIONS = "f32", "int8", "int8_g32", "bf16"


@dataclass(frozen=True)
class Input:
    """How to make one. Indices are below a `limit`, and if `are_distinct` none comes twice."""

    is_constant: bool = False
    scale: float = 1
    limit: object = None
    are_distinct: bool = False
    layout: tuple | None = None  # For each axis from the innermost in memory: which it is, its step, and a gap after.
    make: Callable | None = None  # Its values, from its shape, the sizes and a generator of numbers.
    multiplies: Format | None = None  # Of a weight: the activations that it meets,
    meets_rotated: bool = False  # and whether the oracle rotates those, in the place of undoing its own rotation.


class Case:
    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.graph, self.inputs, self.steps = Graph(), {}, []
        self.values, self.results = [], []  # What later steps may read, and what must be an output.
        self.meanings = {}  # By its `id`, the definitions that the oracle takes in the place of an operation.
        self.derived = None  # Of gradients: the forward operations, their result, its slopes, and each input's.
        self.target, self.target_name = self._target()
        self.threads = self.random.choice([1, 1, 2, 2, 3])
        self.guard = self.random.choices(["end", "start", None], [6, 3, 1])[0]
        self.is_staged, self.is_symbolic, self.has_specials = self.chance(0.4), self.chance(0.35), self.chance(0.1)
        self.is_derived = seed % 8 == 3
        self.has_specials &= not self.is_derived
        self.calls = [{} for _ in range(3 if self.is_symbolic else 1)]  # The value of each symbol in each call.
        self.weights = self.activations = None  # What a staged graph's layers are rounded to.
        self.layers = {}  # For each such layer's constant: the axis of its input's channels, and their groups.
        self.seen_by = {}  # For a factor, what a product with it makes of the other.
        if self.is_staged and not self.is_derived and self.chance(0.3):
            self.weights = self.random.choice([*_EXACT_WEIGHTS])
            self.activations = self.random.choice(_LAYERS_ACTIVATIONS)

    def _target(self):
        emulated, gpu = f"emulate:{self.random.choice(_FAMILIES)}", self.random.choice(["sm_80", "sm_90a"])
        name = self.random.choices(["native", "generic", emulated, f"emulate:{gpu}"], [46, 18, 28, 8])[0]
        target, cores, is_small = find_target(name), self.random.choice([1, 2, 2, 8]), self.chance(0.3)
        if isinstance(target, Gpu):
            return target, name
        if is_small:
            target = replace(target, levels=Cpu.of(name, target.triple, target.family, _SMALL_CACHES, 1).levels)
        return target.with_cores(cores), f"{name} ({target.family.name}, {cores} cores{', small caches' * is_small})"

    @property
    def on_gpu(self):
        return isinstance(self.target, Gpu)

    @property
    def definitions(self):
        return [each for operation in self.graph.operations for each in self.meanings.get(id(operation), [operation])]

    def mean(self, first, *definitions):
        """Say what the operations from the `first` on compute, and return that."""
        *steps, last = self.graph.operations[first:] or [None]
        self.meanings |= {id(step): [] for step in steps} | {id(last): definitions}
        return definitions[-1].output

    @property
    def formats(self):
        return (weight_format(self.weights), activation_format(self.activations)) if self.weights else (None, None)

    def chance(self, probability):
        return self.random.random() < probability

    def number(self, most, least=0):
        """Tiny, ragged or round, and now and then zero."""
        if not least and self.chance(0.01):
            return 0
        if most > _LARGE[-1] and self.chance(0.7):
            return self.random.randint(most * 9 // 10, most)
        choices = [n for n in (_LARGE if most >= _LARGE[0] and self.chance(0.6) else _SMALL) if least <= n <= most]
        return self.random.choice(choices or [max(least, 1)])

    def extent(self, most, least=0):
        if not (self.is_symbolic and self.chance(0.4)):
            return lift(self.number(most, least))
        symbol = Size(f"n{len(self.calls[0])}")
        for sizes in self.calls:
            sizes[symbol] = least if self.chance(0.08) else self.number(most, least)
        return symbol

    def most(self, *extents):
        return max(prod(evaluate(lift(extent), sizes) for extent in extents) for sizes in self.calls)

    def least(self, *extents):
        return min(prod(evaluate(lift(extent), sizes) for extent in extents) for sizes in self.calls)

    def input(self, shape, dtype=f32, may_be_constant=True, may_be_strided=True, **how):
        buffer = array(f"x{len(self.inputs)}", dtype, *shape)
        is_constant = how.pop(
            "is_constant", may_be_constant and self.is_staged and not self.weights and self.chance(0.6)
        )
        layout = self._layout(len(shape)) if may_be_strided and shape and self.chance(0.25) else None
        if layout:
            strides = _strides(layout, buffer.shape)
            is_hidden = self.is_symbolic and self.chance(0.4)
            buffer = replace(buffer, strides=tuple(self._stride(stride, is_hidden) for stride in strides))
        self.inputs[buffer] = Input(is_constant, layout=layout, **how)
        return buffer

    def adopt(self, buffer, **how):
        self.inputs[buffer] = Input(**how)

    def _layout(self, rank):
        order = self.random.sample(range(rank), rank) if self.chance(0.6) else reversed(range(rank))
        steps = [1] * 8 + [2, 0] + [-1] * (not self.on_gpu)
        return tuple((axis, self.random.choice(steps), self.random.choice([0, 0, 1, 5])) for axis in order)

    def _stride(self, stride, is_hidden):
        """As a symbol of its own, unless it is a number that the compiler may know."""
        values = [evaluate(stride, sizes) for sizes in self.calls]
        if min(values) < 0 or (isinstance(stride, Const) and not is_hidden):
            return stride
        symbol = Size(f"s{len(self.calls[0])}")
        for sizes, value in zip(self.calls, values, strict=True):
            sizes[symbol] = value
        return symbol

    def factor(self, shape, dtype, depth, channels=-1, groups=1):
        """What a layer multiplies its input by."""
        scale = max(self.most(depth), 1) ** -0.5
        if not self.weights:
            return self.input(shape, dtype, scale=scale)
        levels = _EXACT_WEIGHTS[self.weights]
        unit = 2.0 ** round(log2(scale / max(levels)))
        buffer = self.input(
            shape, dtype, is_constant=True, make=lambda own, _, numbers: numbers.choice(levels, own) * unit
        )
        self.layers[buffer] = channels, groups
        return buffer

    def weight(self, shape, format, activations, meets_rotated=False):
        buffer = nn.weight(f"w{len(self.inputs)}", shape, format)
        self.inputs[buffer] = Input(True, multiplies=activations, meets_rotated=meets_rotated)
        return buffer

    def array_for(self, buffer, sizes, numbers, has_specials):
        how, shape = self.inputs[buffer], shape_of(buffer, sizes)
        if how.make:
            values = how.make(shape, sizes, numbers)
        elif how.limit is not None:
            values = numbers.choice(evaluate(lift(how.limit), sizes), shape, not how.are_distinct) if prod(shape) else 0
        elif buffer.dtype.is_float:
            values = np.array(numbers.standard_normal(shape) * how.scale)
            if has_specials and not how.is_constant and values.size and numbers.random() < 0.5:
                values.flat[numbers.integers(values.size, size=2)] = numbers.choice(_SPECIALS, 2)
        elif buffer.dtype == boolean:
            values = numbers.random(shape) < 0.7
        else:
            extremes = numbers.integers(-(2**63), 2**63, shape) * (numbers.random(shape) < numbers.choice([0, 0, 0.2]))
            values = numbers.integers(-9, 10, shape) + extremes
        values = np.broadcast_to(values, shape).astype(buffer.dtype.numpy, order="C")
        if not how.layout:
            return values
        strides = [evaluate(stride, sizes) * values.itemsize for stride in buffer.strides]
        reach = sum(abs(stride) * extent for stride, extent in zip(strides, shape, strict=True)) + values.itemsize
        strided = np.ndarray(shape, values.dtype, np.zeros(2 * reach, np.uint8), reach, strides)
        strided[...] = values
        return strided

    def __str__(self):
        way = f"with constants in ({self.weights}, {self.activations})" if self.is_staged else "compile_graph"
        calls = "; ".join(" ".join(f"{size.name}={n}" for size, n in sizes.items()) for sizes in self.calls)
        lines = [f"seed {self.seed}: {way} for {self.target_name}, {self.threads} threads, guards at {self.guard}"]
        lines += [f"steps: {', '.join(self.steps)}", *[f"calls: {calls}"] * self.is_symbolic]
        for buffer, how in self.inputs.items():
            strides = f", strides {_listed(buffer.strides)}" if buffer.strides else ""
            role = "constant" if how.is_constant else "input"
            lines.append(f"{role} {buffer.name}: {buffer.format or buffer.dtype}{_listed(buffer.shape)}{strides}")
        return "\n".join([*lines, str(self.graph)])


def _strides(layout, shape):
    strides, span = [None] * len(shape), lift(1)
    for axis, step, gap in layout:
        strides[axis] = span * step if step else lift(0)
        span = span * (shape[axis] * abs(step) + gap) if step else span
    return strides


def _listed(extents):
    return f"[{', '.join(map(show, extents))}]"
