"""The whole path: graph, fusion, groups, kernels, native code."""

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
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.stmt import Kernel, Parameter
from bitlathe.progress import Progress, silent
from bitlathe.runtime.loader import NativeKernel, load_kernel
from bitlathe.runtime.pool_kernels import WAVE_STEPS
from bitlathe.runtime.program import Launch, Program
from bitlathe.targets.cpu import Cpu


@dataclass(frozen=True, slots=True)
class Compiled:
    program: Program
    weights: dict[Buffer, Decoder]  # How each weight must be packed, and the buffers that take its planes.


def group_graph(graph: Graph, dump: Dump, target: Cpu) -> Grouped:
    dump.write("built.txt", graph.__str__)
    graph = inline(prune(graph))
    dump.write("inline.txt", graph.__str__)
    return form_groups(graph, target)


def compile_graph(graph: Graph, name: str, target: Cpu, progress: Progress = silent) -> Compiled:
    dump = Dump(f"graph-{name}")
    grouped = group_graph(graph, dump, target)
    prints = [fingerprint(group) for group in grouped.groups]
    # Groups of one structure, such as those of a model's layers, are built and compiled once.
    distinct = {print_.digest: (group, print_.parameters) for group, print_ in zip(grouped.groups, prints, strict=True)}
    kernels: dict[str, NativeKernel] = {}
    for digest, (group, parameters) in distinct.items():
        progress("Compiling", len(kernels), len(distinct))
        kernels[digest] = load_kernel(digest, partial(build_kernel, group, parameters, target), target)

    footprints = [
        Footprint(tuple(p for p in print_.parameters if isinstance(p, Buffer)), group.writes)
        for group, print_ in zip(grouped.groups, prints, strict=True)
    ]
    waves = plan_waves(footprints, WAVE_STEPS)
    regions = plan_memory([[footprints[index] for index in wave] for wave in waves], grouped.temporaries)
    launches = [[Launch(kernels[prints[index].digest], prints[index].parameters) for index in wave] for wave in waves]
    dump.write("waves.txt", lambda: "\n".join(" | ".join(_label(grouped.groups[i]) for i in wave) for wave in waves))
    return Compiled(Program(launches, regions), grouped.weights)


def build_kernel(group: Group, parameters: tuple[Parameter, ...], target: Cpu) -> Kernel:
    return replace(group.build(target), parameters=parameters)


def _label(group: Group) -> str:
    return f"{type(group).__name__} -> {group.writes[0].name}"
