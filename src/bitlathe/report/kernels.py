"""One kernel's findings: its schedule, and its traffic beside the lower bound at each level."""

import math
from dataclasses import replace
from typing import Final

import numpy as np

from bitlathe.analysis.accelerator.hierarchy import AcceleratorSchedule, plan
from bitlathe.analysis.access_patterns import Sizes, Summary, at_sizes, plain_name
from bitlathe.analysis.hbl import exponent, inequalities
from bitlathe.analysis.lower_bounds import Bound, lower_bound
from bitlathe.analysis.nest import Nest
from bitlathe.analysis.simulator.memories import through_cache, through_scratchpad
from bitlathe.analysis.simulator.replay import replay
from bitlathe.backends.cpu.cost import peak_operations
from bitlathe.backends.cpu.custom import Custom
from bitlathe.backends.cpu.fused import Fused
from bitlathe.graph.fusion.groups import Group
from bitlathe.report.findings import Boundary, KernelFindings, Proof
from bitlathe.schedule.policy import predict
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.target import Target

SIMULATED_ITERATIONS: Final = 1 << 20  # More would keep a user waiting.
_TEMPLATES: Final = ("contraction", "attention")  # The kinds that are built around one instruction.


def of_group(group: Group, calls: int, sizes: Sizes, cpu: Cpu) -> list[KernelFindings]:
    """A fused kernel is given as its members, each as one core sees it for one block, as if nothing were cached."""
    assert not isinstance(group, Custom), "nothing that `explain` takes can call a user's kernel"
    if not isinstance(group, Fused):
        return [_on_cpu(group.name, calls, group.summary(sizes, cpu), cpu)]
    core, calls = cpu.one_core(), calls * math.ceil(at_sizes(group.tasks, sizes) / cpu.cores)
    note = {"cores": f"each takes blocks of {group.block} rows through {group.name}; calls are one core's"}
    members = (_on_cpu(member.name, calls, member.summary(sizes, core), core) for member in group.members)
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


def on_scratchpads(
    name: str, calls: int, nest: Nest, bounded: Nest, target: Target, has_speeds: bool
) -> KernelFindings:
    chosen, hertz = plan(nest, target), 1e9 * target.gigahertz
    names, levels, tiles, choices = chosen.loops.nest.loops, [], {}, {}
    for index, (level, stage) in enumerate(zip(target.levels, chosen.stages, strict=True)):
        if level.mesh:
            spread = zip(names, stage.shared, stage.own, strict=True)
            factors = {loop: -(-shared // own) for loop, shared, own in spread if shared > own}
            tiles[f"{' x '.join(map(str, level.mesh))} units of {level.name}"] = factors
        running = [names[loop] for loop in stage.order if stage.shared[loop] < chosen.tile(index)[loop]]
        if running and (index or level.mesh):
            choices[f"order in {level.name}"] = ", ".join(running)
        if level.capacity is not None:
            tiles[level.name] = dict(zip(names, chosen.tile(index), strict=True))
            levels.append(_fed_level(chosen, nest, bounded, index))
    if names != nest.loops:
        choices["loops"] = f"tiles are boxes in {', '.join(names)}"
    return KernelFindings(
        name,
        calls,
        "simulated",
        None,
        None,
        loops_of(nest),
        tiles,
        choices,
        exponent_of(bounded),
        levels,
        2 * nest.iterations,
        math.ceil(chosen.traffic(len(target.levels) - 1) / 8),
        2 * target.copies(-1) * hertz if has_speeds else None,
        chosen.cycles / hertz if has_speeds else None,
    )


def _fed_level(chosen: AcceleratorSchedule, nest: Nest, bounded: Nest, index: int) -> Boundary:
    """The copies of a level that one memory feeds count as one, since what several of them need is sent once."""
    target = chosen.target
    level, copies = target.levels[index], target.copies(index + 1)
    capacity = target.capacity(index) * target.copies(index) // copies
    found = boundary(
        level.name, capacity, copies, chosen.traffic(index + 1), lower_bound(bounded, 8 * capacity, copies)
    )
    if chosen.loops.nest.iterations > SIMULATED_ITERATIONS or nest != bounded:  # Only an exact nest can be replayed.
        return found
    trace = replay(nest, chosen.cuts(index + 1), chosen.loops)
    traffic = through_cache(trace, replace(level, capacity=capacity)) if level.ways else through_scratchpad(trace)
    return replace(found, simulated_bytes=math.ceil(traffic.bits / 8))


def boundary(name: str, capacity: int, copies: int, traffic_bits: float, bound: Bound) -> Boundary:
    proof = None
    if certificate := bound.certificate:
        nest, system = certificate.nest, inequalities(certificate.nest, certificate.accesses)
        assert system is not None
        arrays = (plain_name(nest.accesses[j].array) for j in certificate.accesses)
        boxes = (",".join(nest.loops[loop] for loop in box) for box in system.boxes)
        s, z = zip(arrays, map(str, certificate.s), strict=True), zip(boxes, map(str, certificate.z), strict=True)
        proof = Proof([*s], [*z], bound.stretch and bound.stretch / 8)
    return Boundary(
        name, capacity, copies, math.ceil(traffic_bits / 8), round(bound.bits / 8), bound.argument.value, proof
    )


def exponent_of(nest: Nest) -> float | None:
    optimum = exponent(nest)
    return float(optimum.sigma) if optimum else None


def loops_of(nest: Nest) -> dict[str, int]:
    return dict(zip(nest.loops, nest.extents, strict=True))
