"""The machine's own limits: the rate of each multiply-add instruction, and of reading memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from bitlathe.backends.cpu.program import CpuProgram
from bitlathe.backends.cpu.table import Launch
from bitlathe.formats.codec import Array
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Buffer, Op, iota, lift
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.types import i32
from bitlathe.runtime.loader import load_kernel
from bitlathe.runtime.memory import allocate
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

_TRIPS = 1 << 21
_READ_BYTES = 1 << 30  # Far more than any last-level cache.
_TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Probe:
    name: str
    work: float  # Operations or bytes in one run.
    run: Callable[[], None]


def instruction_probe(instruction: Instruction, target: Cpu, threads: int) -> Probe:
    """A square register tile. One operand is reloaded each trip, so that no product can be hoisted out of the loop."""
    k, tasks, side = Builder(), threads * _TASKS_PER_THREAD, math.isqrt(target.family.registers // 2 + 1)
    operands = {"sums": instruction.sums, "weights": instruction.weights, "activations": instruction.activations}
    count = side * side
    buffers = [array(name, operand.element, tasks, count, operand.vector.lanes) for name, operand in operands.items()]
    for task in k.parallel(tasks):
        held = sums, weights, activations = [k.registers(name, o.vector, count) for name, o in operands.items()]
        for index in k.unrolled(count):
            for registers, buffer in zip(held, buffers, strict=True):
                k.store(registers[index], buffer[task, index, iota(registers.dtype.lanes)])
        for trip in k.serial(_TRIPS):
            for index in k.unrolled(side):
                k.store(activations[index], buffers[2][task, trip % 2 * side + index, iota(activations.dtype.lanes)])
            for index in k.unrolled(count):
                k.store(sums[index], instruction.apply(sums[index], weights[index % side], activations[index // side]))
        for index in k.unrolled(count):
            k.store(buffers[0][task, index, iota(sums.dtype.lanes)], sums[index])
    arrays = {buffer: allocate(buffer.extents, buffer.dtype.numpy) for buffer in buffers}
    operations = 2 * instruction.rows * instruction.depth * count * _TRIPS * tasks
    return Probe(f"{instruction.name}, GOP/s", operations, _runner(k, arrays, target, threads))


def read_probe(target: Cpu, threads: int) -> Probe:
    """Several prefetched streams to a core, over huge pages."""
    k, tasks, family = Builder(), threads * _TASKS_PER_THREAD, target.family
    per_line = family.line_bytes // 4
    lines = _READ_BYTES // family.line_bytes // tasks // family.streams
    data = array("data", i32, tasks, family.streams, lines | 1, per_line)
    totals = array("totals", i32, tasks, per_line)
    for task in k.parallel(tasks):
        total = k.variable("total", lift(0, i32).broadcast(per_line))
        for line in k.serial(lines):
            for stream in k.unrolled(family.streams):
                ahead = family.prefetch_bytes // family.streams // family.line_bytes
                k.prefetch(data[task, stream, line + ahead, 0], level=0)
                k.store(total, data[task, stream, line, iota(per_line)], Op.ADD)
        k.store(totals[task, iota(per_line)], total)
    arrays = {buffer: allocate(buffer.extents, np.int32, huge_pages=True) for buffer in (data, totals)}
    arrays[data].fill(1)
    run = _runner(k, arrays, target, threads)
    run()
    assert (arrays[totals] == lines * family.streams).all(), "the probe did not read every line"
    return Probe("memory read, GB/s", tasks * family.streams * lines * family.line_bytes, run)


def probes(target: Cpu, threads: int) -> list[Probe]:
    arithmetic = [instruction_probe(instruction, target, threads) for instruction in target.family.instructions]
    return [*arithmetic, read_probe(target, threads)]


def _runner(k: Builder, arrays: Mapping[Buffer, Array], target: Cpu, threads: int) -> Callable[[], None]:
    kernel = k.kernel("probe")
    native = load_kernel(fingerprint(kernel.body).digest, lambda: kernel, target)
    program = CpuProgram([[Launch(native, kernel.parameters)]], [])
    return lambda: program(arrays, threads)
