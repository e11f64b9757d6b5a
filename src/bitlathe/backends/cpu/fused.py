"""Several kernels as one: a task takes a block of rows through all of them, with the arrays between them in scratch."""

from dataclasses import dataclass, replace

from bitlathe.analysis.access_patterns import operations
from bitlathe.backends.cpu.encode import Encode
from bitlathe.backends.cpu.gemm.template import Contraction
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Index, Iota, Memory, Var, ceil_div, lift, minimum
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Allocate, Block, For, Kernel, Let, LoopKind, Prefetch, Stmt, Store
from bitlathe.ir.walk import loads, rewrite, substitute, variables
from bitlathe.targets.cpu import Cpu


@dataclass(frozen=True, slots=True)
class Fused(Composite):
    rows: Index
    block: int
    start: Var  # The members work on the block of rows from here.
    members: tuple[ByRule | Encode | Contraction, ...]
    ends_short: bool = False  # Whether the members stop at the last row. Otherwise they take a whole block.

    @property
    def name(self) -> str:
        return " + ".join(member.name for member in self.members)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for member in self.members for buffer in member.writes if buffer.memory is Memory.GLOBAL)

    @property
    def tasks(self) -> Expr:
        return ceil_div(lift(self.rows), self.block)

    def build(self, cpu: Cpu) -> Kernel:
        k, ruled = Builder(), [member for member in self.members if isinstance(member, ByRule) and self.ends_short]
        busiest = max(ruled, key=lambda member: operations(member.definition.value), default=None)
        for task in k.parallel(self.tasks):
            # A whole block moves back to end at the last row. Those that it shares get the same bits from both tasks.
            first = task * self.block
            k.add(Let(self.start, first if self.ends_short else minimum(first, self.rows - self.block)))
            for buffer in dict.fromkeys(buffer for member in self.members for buffer in member.writes):
                if buffer.memory is not Memory.GLOBAL:
                    k.add(Allocate(buffer))
            for member in self.members:
                kernel = member.as_one_task(cpu) if isinstance(member, ByRule) else member.build(cpu.one_core())
                for stmt in self._fetching_ahead(kernel.body) if member is busiest else kernel.body:
                    k.add(replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) else stmt)
        return k.kernel("fused")

    def _fetching_ahead(self, body: Block) -> Block:
        """The next block's rows arrive while the member with the most arithmetic works on these."""

        def with_hints(stmt: Stmt) -> Block:
            places = loads(stmt.value) if isinstance(stmt, Store) else []
            own = [p for p in places if p.lanes > 1 and p.mask is None and self.start in variables(p)]
            ahead = (substitute(p, {self.start: self.start + self.block, Iota(p.lanes): lift(0)}) for p in own)
            return (*(Prefetch(place, 1) for place in ahead if len(loads(place)) == 1), stmt)

        return rewrite(body, statement=with_hints)
