"""A user's instruction is tried before it is trusted: whether it compiles and runs at all, and does what it says."""

from collections.abc import Callable
from typing import Final

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.registry import backend_for
from bitlathe.errors import TargetError
from bitlathe.formats.codec import Array
from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Buffer, Expr, iota
from bitlathe.ir.interpret import interpret
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import DType
from bitlathe.schedule.primitives.replace import Meaning
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import can_run
from bitlathe.targets.nvidia import Gpu

_TRIALS: Final = 32
_TOLERANCE: Final = 1e-2  # Of a float, beside the largest in its trial. An instruction may only approximate.


def require_true(meaning: Meaning, call: Callable[..., Expr], target: Cpu | Gpu) -> None:
    types = (*meaning.intrinsic.operands, meaning.intrinsic.result)
    *inputs, output = buffers = [array(f"operand{n}", t.scalar, _TRIALS, t.lanes) for n, t in enumerate(types)]

    def trials(function: Callable[..., Expr]) -> Kernel:
        k = Builder()
        for trial in k.serial(_TRIALS):
            *vectors, place = (buffer[trial, iota(buffer.extents[1])] for buffer in buffers)
            k.store(place, function(*vectors))
        return k.kernel("trial", tuple(buffers))

    spelled = trials(call)
    if failure := backend_for(target).failure_of(spelled):
        raise TargetError(
            f"{meaning.name} does not work on {target.name}: {failure}\n"
            f"Mend its spelling, or run its meaning with target='emulate:{target.name}'."
        )
    if not can_run(target):
        return
    generator = np.random.default_rng(0)
    arrays = {buffer: _samples(buffer, generator) for buffer in inputs}
    expected, found = (np.zeros(output.extents, output.dtype.numpy) for _ in range(2))
    interpret(trials(meaning.of), arrays | {output: expected})
    compile_graph(Graph([KernelCall("trial", spelled.body)]), "trial", target).program(arrays | {output: found}, 1)
    for trial in range(_TRIALS):
        if not _agree(expected[trial], found[trial], output.dtype):
            given = ", ".join(
                f"{named.name} = {arrays[own][trial]}" for named, own in zip(meaning.inputs, inputs, strict=True)
            )
            raise TargetError(
                f"{meaning.name} does not do what it says on {target.name}. For {given} it gives {found[trial]}, "
                f"and its meaning gives {expected[trial]}. Mend one of them."
            )


def _samples(buffer: Buffer, generator: np.random.Generator) -> Array:
    """Random operands for the trials. Integers take their whole range, and in the first trials only its ends."""
    dtype = buffer.dtype.numpy
    if not buffer.dtype.is_integer:
        return generator.standard_normal(buffer.extents).astype(dtype)
    ends = np.iinfo(dtype)
    values = generator.integers(ends.min, ends.max, buffer.extents, dtype, endpoint=True)
    values[:4] = generator.choice(np.array([ends.min, ends.max], dtype), values[:4].shape)
    return values


def _agree(expected: Array, found: Array, dtype: DType) -> bool:
    if not dtype.is_float:
        return bool(np.array_equal(expected, found))
    wanted = expected.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    return bool(np.allclose(found.astype(np.float64), wanted, rtol=0, atol=_TOLERANCE * scale, equal_nan=True))
