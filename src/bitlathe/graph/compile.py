"""The whole path: graph, fusion, groups, kernels, native code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from bitlathe.codegen.dump import Dump
from bitlathe.decode.decoder import Decoder
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Group, Grouped, form_groups
from bitlathe.graph.inline import inline
from bitlathe.graph.plan import Footprint, plan_memory, plan_waves
from bitlathe.graph.prune import prune
from bitlathe.ir.expr import Buffer
from bitlathe.ir.fingerprint import Fingerprint, fingerprint
from bitlathe.ir.stmt import Kernel, Parameter
from bitlathe.progress import Progress, silent
from bitlathe.runtime.loader import NativeKernel, load_kernel
from bitlathe.runtime.pool_kernels import WAVE_STEPS
from bitlathe.runtime.program import Launch, Program
from bitlathe.targets.cpu import Cpu


@dataclass(frozen=True, slots=True)
class Plan:
    kernels: dict[str, Callable[[], Kernel]]  # By digest. Groups of one structure, such as a model's layers, share one.
    waves: list[list[Fingerprint]]  # Each step's kernel and arguments.
    regions: list[list[Buffer]]  # Temporaries that share their memory.


@dataclass(frozen=True, slots=True)
class Compiled:
    program: Program
    weights: dict[Buffer, Decoder]  # How each weight must be packed, and the buffers that take its planes.


def group_graph(graph: Graph, dump: Dump, target: Cpu) -> Grouped:
    dump.write("built.txt", graph.__str__)
    graph = inline(prune(graph))
    dump.write("inline.txt", graph.__str__)
    return form_groups(graph, target)


def plan_groups(grouped: Grouped, dump: Dump, target: Cpu) -> Plan:
    prints = [fingerprint(group) for group in grouped.groups]
    pairs = list(zip(grouped.groups, prints, strict=True))
    footprints = [Footprint(tuple(p for p in own.parameters if isinstance(p, Buffer)), g.writes) for g, own in pairs]
    waves = plan_waves(footprints, WAVE_STEPS)
    dump.write("waves.txt", lambda: "\n".join(" | ".join(_label(grouped.groups[i]) for i in wave) for wave in waves))
    return Plan(
        {own.digest: partial(build_kernel, group, own.parameters, target) for group, own in pairs},
        [[prints[index] for index in wave] for wave in waves],
        plan_memory([[footprints[index] for index in wave] for wave in waves], grouped.temporaries),
    )


def compile_graph(graph: Graph, name: str, target: Cpu, progress: Progress = silent) -> Compiled:
    dump = Dump(f"graph-{name}")
    grouped = group_graph(graph, dump, target)
    plan, kernels = plan_groups(grouped, dump, target), dict[str, NativeKernel]()
    for digest, build in plan.kernels.items():
        progress("Compiling", len(kernels), len(plan.kernels))
        kernels[digest] = load_kernel(digest, build, target)
    launches = [[Launch(kernels[step.digest], step.parameters) for step in wave] for wave in plan.waves]
    return Compiled(Program(launches, plan.regions), grouped.weights)


def build_kernel(group: Group, parameters: tuple[Parameter, ...], target: Cpu) -> Kernel:
    return replace(group.build(target), parameters=parameters)


def _label(group: Group) -> str:
    return f"{type(group).__name__} -> {group.writes[0].name}"
