"""The whole path: graph, fusion, groups, kernels, native code."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bitlathe.backends.cpu.attention.segments import spread_segments
from bitlathe.backends.cpu.passes.needless_copies import skip_needless_copies
from bitlathe.backends.cpu.program import Launch, Program
from bitlathe.backends.gpu.program import GpuProgram, Step
from bitlathe.codegen.dump import Dump
from bitlathe.decode.decoder import Decoder
from bitlathe.graph.fusion.find_attention import find_attention
from bitlathe.graph.fusion.groups import Group, Grouped, form_groups
from bitlathe.graph.fusion.kernel_calls import group_around_calls
from bitlathe.graph.fusion.rows import fuse_rows
from bitlathe.graph.graph import Graph, overwritten
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.graph.passes.inline import inline
from bitlathe.graph.passes.reductions import hoist_reductions, spread_reductions
from bitlathe.graph.plan import Footprint, plan_memory, plan_waves
from bitlathe.ir.expr import Buffer
from bitlathe.ir.fingerprint import Fingerprint, fingerprint
from bitlathe.ir.stmt import Kernel, Parameter
from bitlathe.progress import Progress, silent
from bitlathe.runtime.loader import load_kernels
from bitlathe.runtime.pool_kernels import WAVE_STEPS
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


@dataclass(frozen=True, slots=True)
class Plan:
    # By digest, with its parameters. Groups of one structure, such as a model's layers, are compiled once.
    groups: dict[str, tuple[Group, tuple[Parameter, ...]]]
    waves: list[list[Fingerprint]]  # Each step's kernel and arguments.
    regions: list[list[Buffer]]  # Temporaries that share their memory.


@dataclass(frozen=True, slots=True)
class Compiled:
    program: Program | GpuProgram
    weights: dict[Buffer, Decoder]  # How each weight must be packed, and the buffers that take its planes.


def fuse(graph: Graph, dump: Dump, target: Cpu | Gpu) -> Graph:
    dump.write("built.txt", graph.__str__)
    graph = inline(hoist_reductions(eliminate_dead_code(graph)))
    dump.write("inline.txt", graph.__str__)
    return find_attention(skip_needless_copies(graph), target) if isinstance(target, Cpu) else graph


def group_fused(graph: Graph, target: Cpu | Gpu, weights: dict[Buffer, Decoder] | None = None) -> Grouped:
    """One group for each kernel, of a graph that `fuse` has been through."""
    grouped = fuse_rows(spread_reductions(form_groups(graph, target, weights), target), graph, target)
    return spread_segments(grouped, target)


def group_graph(graph: Graph, dump: Dump, target: Cpu | Gpu) -> Grouped:
    if graph.calls:
        return group_around_calls(graph, target, partial(fuse, dump=dump, target=target), group_fused)
    return group_fused(fuse(graph, dump, target), target)


def plan_groups(grouped: Grouped, dump: Dump) -> Plan:
    def given(parameters: Sequence[Parameter]) -> tuple[Any, ...]:
        return tuple(grouped.arguments.get(parameter, parameter) for parameter in parameters)

    pairs = [(group, fingerprint(group)) for group in grouped.groups]
    steps = [Fingerprint(own.digest, given(own.parameters)) for _, own in pairs]
    footprints = [
        Footprint(given([p for p in own.parameters if isinstance(p, Buffer)]), given(group.writes))
        for group, own in pairs
    ]
    waves = plan_waves(footprints, WAVE_STEPS)
    dump.write("waves.txt", lambda: "\n".join(" | ".join(_label(grouped.groups[i]) for i in wave) for wave in waves))
    return Plan(
        {own.digest: (group, own.parameters) for group, own in pairs},
        [[steps[index] for index in wave] for wave in waves],
        plan_memory([[footprints[index] for index in wave] for wave in waves], grouped.temporaries),
    )


def compile_graph(graph: Graph, name: str, target: Cpu | Gpu, progress: Progress = silent) -> Compiled:
    dump = Dump(f"graph-{name}")
    results = overwritten(graph) if isinstance(target, Gpu) else ()
    return compile_groups(group_graph(graph, dump, target), dump, target, progress, results)


def compile_groups(
    grouped: Grouped, dump: Dump, target: Cpu | Gpu, progress: Progress = silent, results: Collection[Buffer] = ()
) -> Compiled:
    """A GPU needs no copy of what its `results` hold before a call."""
    plan = plan_groups(grouped, dump)
    if isinstance(target, Gpu):  # Its kernels are compiled as the sizes of calls come to need them.
        steps = [Step(*plan.groups[step.digest], step.parameters) for wave in plan.waves for step in wave]
        written = {buffer for group in grouped.groups for buffer in group.writes}
        return Compiled(GpuProgram(steps, plan.regions, written, target, results), grouped.weights)
    builders = {digest: partial(build_kernel, *group, target) for digest, group in plan.groups.items()}
    kernels = load_kernels(builders, target, progress)
    launches = [[Launch(kernels[step.digest], step.parameters) for step in wave] for wave in plan.waves]
    return Compiled(Program(launches, plan.regions), grouped.weights)


def build_kernel(group: Group, parameters: tuple[Parameter, ...], target: Cpu) -> Kernel:
    return replace(group.build(target), parameters=parameters)


def _label(group: Group) -> str:
    return f"{type(group).__name__} -> {group.writes[0].name}"
