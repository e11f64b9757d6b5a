"""What the CPU's cost model says of a kernel."""

import math
from dataclasses import replace
from typing import Final

import numpy as np

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.analysis.findings import KernelFindings, boundary, exponent_of, loops_of
from bitlathe.analysis.lower_bounds import lower_bound
from bitlathe.backends.cpu.cost import peak_operations
from bitlathe.backends.cpu.summary import Summary
from bitlathe.backends.cpu.templates import template_of
from bitlathe.graph.groups import Fused, Group
from bitlathe.schedule.policy import predict
from bitlathe.targets.cpu import Cpu

_TEMPLATES: Final = ("contraction", "attention")  # The kinds that are built around one instruction.


def findings_of(group: Group, calls: int, sizes: Sizes, cpu: Cpu) -> list[KernelFindings]:
    """A fused kernel is given as its members, each as one core sees it for one block, as if nothing were cached."""
    if not isinstance(group, Fused):
        return [_on_cpu(group.name, calls, template_of(group).summary(sizes, cpu), cpu)]
    core, calls = cpu.one_core(), calls * math.ceil(at_sizes(group.tasks, sizes) / cpu.cores)
    note = {"cores": f"each takes blocks of {group.block} rows through {group.name}; calls are one core's"}
    members = (_on_cpu(each.name, calls, template_of(each).summary(sizes, core), core) for each in group.members)
    return [replace(kernel, choices=kernel.choices | note) for kernel in members]


def _on_cpu(name: str, calls: int, summary: Summary, cpu: Cpu) -> KernelFindings:
    prediction, hertz = predict(summary.chosen, cpu), 1e9 * cpu.gigahertz
    tasks, levels = int(np.sum(prediction.tasks)), []
    held = cpu.cores * cpu.family.registers * cpu.family.vector_bytes
    for index, traffic in enumerate(prediction.traffic):
        copies = cpu.copies(index)
        bits = 8 * float(np.sum(traffic)) * min(tasks, cpu.cores // copies)
        held += cpu.capacity(index) * copies  # A cache need not repeat what the nearer ones hold.
        bound = lower_bound(summary.bounded, 8 * held / copies, copies)
        levels.append(boundary(cpu.levels[index].name, cpu.capacity(index), copies, bits, bound))
    return KernelFindings(
        name,
        calls,
        summary.kind,
        summary.instruction.name if summary.kind in _TEMPLATES else f"f32 vectors of {cpu.lanes}",
        summary.decoder,
        loops_of(summary.bounded),
        summary.tiles,
        summary.choices | {"cores": f"{tasks} task{'s' * (tasks > 1)} on {min(tasks, cpu.cores)} of {cpu.cores}"},
        exponent_of(summary.bounded),
        levels,
        round(summary.operations),
        levels[-1].traffic_bytes * levels[-1].copies,
        peak_operations(summary.instruction, cpu) * cpu.cores * hertz,
        float(np.sum(prediction.cycles)) / hertz,
    )
