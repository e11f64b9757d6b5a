"""Several kernels as one: a task takes a block of rows through all of them, with the arrays between them in scratch."""

from dataclasses import dataclass, replace

from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import Buffer, Var, ceil_div, minimum
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Allocate, For, Kernel, Let, LoopKind
from bitlathe.kernels.contraction import Contraction
from bitlathe.kernels.encode import Encode
from bitlathe.kernels.rules import ByRule
from bitlathe.targets.cpu import Cpu


@dataclass(frozen=True, slots=True)
class Fused(Composite):
    rows: int
    block: int
    start: Var  # The members work on the block of rows from here.
    members: tuple[ByRule | Encode | Contraction, ...]

    @property
    def name(self) -> str:
        return " + ".join(member.name for member in self.members)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.members[-1].writes

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.block)

    def build(self, cpu: Cpu) -> Kernel:
        k = Builder()
        for task in k.parallel(self.tasks):
            # The last block moves back to stay whole. The few rows that it shares get the same bits from both tasks.
            k.add(Let(self.start, minimum(task * self.block, self.rows - self.block)))
            for member in self.members:
                for buffer in member.writes if member is not self.members[-1] else ():
                    k.add(Allocate(buffer))
                for stmt in member.build(cpu.one_core()).body:
                    k.add(replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) else stmt)
        return k.kernel("fused")
