"""The template that builds each kind of group on a CPU."""

from dataclasses import replace
from typing import Protocol

from bitlathe.analysis.access_patterns import Sizes, operations
from bitlathe.backends.cpu.attention.segments import Merge
from bitlathe.backends.cpu.attention.template import AttentionKernel
from bitlathe.backends.cpu.custom import CustomKernel
from bitlathe.backends.cpu.encode import EncodeKernel
from bitlathe.backends.cpu.gemm.template import Gemm
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.backends.cpu.scan import ScanKernel
from bitlathe.backends.cpu.summary import Summary
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.groups import Custom, Encode, Fused, Group
from bitlathe.graph.scan import Scan
from bitlathe.ir.builder import Builder
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Iota, Memory, lift, minimum
from bitlathe.ir.stmt import Allocate, Block, For, Kernel, Let, LoopKind, Parameter, Prefetch, Stmt, Store
from bitlathe.ir.walk import loads, rewrite, substitute, variables
from bitlathe.targets.cpu import Cpu


class Template(Protocol):
    def build(self, cpu: Cpu, /) -> Kernel: ...

    def summary(self, sizes: Sizes, cpu: Cpu, /) -> Summary: ...


def template_of(group: Group) -> Template:
    match group:
        case Compute():
            return ByRule(group)
        case Contraction():
            return Gemm(group)
        case Encode():
            return EncodeKernel(group)
        case Custom():
            return CustomKernel(group)
        case Scan():
            return ScanKernel(group)
    assert isinstance(group, AttentionKernel | Merge), f"a CPU has no template for a {type(group).__name__}"
    return group


def build_kernel(group: Group, parameters: tuple[Parameter, ...], cpu: Cpu) -> Kernel:
    """A group's kernel, with its arguments in the order of `parameters`."""
    kernel = _fused(group, cpu) if isinstance(group, Fused) else template_of(group).build(cpu)
    return replace(kernel, parameters=parameters)


def _fused(group: Fused, cpu: Cpu) -> Kernel:
    k, ruled = Builder(), [member for member in group.members if isinstance(member, Compute) and group.ends_short]
    busiest = max(ruled, key=lambda member: operations(member.value), default=None)
    for task in k.parallel(group.tasks):
        # A whole block moves back to end at the last row. Those that it shares get the same bits from both tasks.
        first = task * group.block
        k.add(Let(group.start, first if group.ends_short else minimum(first, group.rows - group.block)))
        for buffer in dict.fromkeys(buffer for member in group.members for buffer in member.writes):
            if buffer.memory is not Memory.GLOBAL:
                k.add(Allocate(buffer))
        for member in group.members:
            template = template_of(member)
            kernel = template.as_one_task(cpu) if isinstance(template, ByRule) else template.build(cpu.one_core())
            for stmt in _fetching_ahead(group, kernel.body) if member is busiest else kernel.body:
                k.add(replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) else stmt)
    return k.kernel("fused")


def _fetching_ahead(group: Fused, body: Block) -> Block:
    """The next block's rows arrive while the member with the most arithmetic works on these."""

    def with_hints(stmt: Stmt) -> Block:
        places = loads(stmt.value) if isinstance(stmt, Store) else []
        own = [p for p in places if p.lanes > 1 and p.mask is None and group.start in variables(p)]
        ahead = (substitute(p, {group.start: group.start + group.block, Iota(p.lanes): lift(0)}) for p in own)
        return (*(Prefetch(place, 1) for place in ahead if len(loads(place)) == 1), stmt)

    return rewrite(body, statement=with_hints)
