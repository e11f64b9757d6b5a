"""LLVM text for a lowered kernel. A kernel has two entry points:

    i64  tasks(ptr arguments)                          how many tasks there are, for these sizes
    void run(ptr arguments, i64 task, ptr scratch)     one of them

`arguments` has a 64-bit word for each parameter: an address or a size.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Final

from bitlathe.codegen.emit_values import ValueEmitter
from bitlathe.codegen.llvm_text import FunctionText
from bitlathe.ir import stmt as s
from bitlathe.ir.affine import first_lane
from bitlathe.ir.expr import Buffer, Call, Const, Expr, Memory, binary, lift, round_up, static
from bitlathe.ir.types import i64, llvm_type
from bitlathe.ir.walk import walk
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import NATIVE
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.ptx import TILE_ALIGNMENT

TASKS: Final = "tasks"
RUN: Final = "run"
_STACK_ALIGNMENT: Final = 16  # That the calling conventions promise.


@dataclass(frozen=True, slots=True)
class Emitted:
    parts: tuple[str, ...]  # The two entry points, and what they need declared.
    scratch_bytes: int  # That a task needs.


def emit(kernel: s.Kernel, target: Cpu, prefix: str = "") -> Emitted:
    """A kernel's entry points. With a `prefix` to their names, they are private to a module of several kernels."""
    counter = _with_arguments(kernel, target)
    runner = _with_arguments(kernel, target)
    linkage = "internal " * bool(prefix)
    match kernel.body:
        case (s.For(var, count, s.LoopKind.PARALLEL, body),):
            runner.values.variables[var] = "%task"
        case body:
            count = lift(1)
    counter.out.line(f"ret i64 {counter.values.text(count)}")
    runner.block(body)
    runner.out.line("ret void")
    functions = (
        counter.out.text(f"{linkage}i64 @{prefix}{TASKS}(ptr %arguments) #0"),
        runner.out.text(f"{linkage}void @{prefix}{RUN}(ptr %arguments, i64 %task, ptr noalias align 64 %scratch) #0"),
    )
    return Emitted((*functions, *runner.out.declarations), runner.scratch_peak)


def module_text(parts: Iterable[str], target: Cpu) -> str:
    """A module made of emitted parts. A declaration that several kernels need is written once."""
    machine = target.machine
    name = "generic" if machine.name == NATIVE else machine.name
    tuning = f'"tune-cpu"="{name}" "prefer-vector-width"="{8 * machine.family.vector_bytes}"'
    if machine.family.vector_bytes > _STACK_ALIGNMENT:  # Or a spilled vector could lie across two cache lines.
        tuning += f" alignstack={machine.family.vector_bytes}"
    distinct = dict.fromkeys(parts)
    return "\n\n".join([f'target triple = "{machine.triple}"', *distinct, f"attributes #0 = {{ nounwind {tuning} }}"])


def _with_arguments(kernel: s.Kernel, target: Cpu) -> "Emitter":
    emitter = Emitter(target)
    for position, parameter in enumerate(kernel.parameters):
        word = emitter.out.define(f"getelementptr i64, ptr %arguments, i64 {position}")
        if isinstance(parameter, Buffer):
            emitter.values.memory.pointers[parameter] = emitter.out.define(f"load ptr, ptr {word}")
        else:
            emitter.values.variables[parameter] = emitter.out.define(f"load i64, ptr {word}")
    return emitter


def _is_read_only(block: s.Block) -> bool:
    """Whether a block leaves global memory as it was."""
    return not any(
        node.place.buffer.memory is Memory.GLOBAL
        if isinstance(node, s.Store)
        else isinstance(node, Call) and not node.intrinsic.meaning and node.intrinsic.changes_memory
        for node in walk(*block)
    )


class Emitter:
    """Statements, as the body of one function. `%scratch` is a task's own memory, or on a GPU its shared memory."""

    def __init__(self, target: Cpu | Gpu) -> None:
        self.out, self.target = FunctionText(), target
        self.values = ValueEmitter(self.out, target)
        self.line_bytes = target.levels[0].granule
        self.scratch_used = self.scratch_peak = 0

    def block(self, block: s.Block) -> None:
        outer_scratch = self.scratch_used
        for stmt in block:
            self.values.begin_statement()
            self.statement(stmt)
        self.scratch_used = outer_scratch

    def statement(self, stmt: s.Stmt) -> None:
        values = self.values
        match stmt:
            case s.Let(var, value):
                values.variables[var] = values.value(value)
            case s.Allocate(buffer):
                values.memory.pointers[buffer] = self.allocate(buffer)
            case s.Store(place, value, combine):
                values.memory.store(place, value if combine is None else binary(combine, place, value))
            case s.Prefetch(place, level):
                address = values.memory.address(place.buffer, first_lane(place.indices[0]))
                on_gpu = f'asm sideeffect "prefetch.L{min(level + 1, 2)} [$0];", "l"(ptr {address})'
                on_cpu = f"@llvm.prefetch.p0(ptr {address}, i32 0, i32 {3 - level}, i32 1)"
                self.out.line(f"call void {on_gpu if isinstance(self.target, Gpu) else on_cpu}")
            case s.For(var, extent, s.LoopKind.UNROLLED, body):
                for index in range(static(extent)):
                    values.variables[var] = index
                    self.block(body)
            case s.For(var, extent, _, body):
                self.counted_loop(var, extent, body)
            case s.While(condition, body):
                self.loop(lambda: values.text(condition), lambda: self.block(body))
            case s.If(condition, then, otherwise) if isinstance(known := values.value(condition), int):
                self.block(then if known else otherwise)
            case s.If(condition, then, otherwise):
                self.branch(values.text(condition), lambda: self.block(then), lambda: self.block(otherwise))

    def allocate(self, buffer: Buffer) -> str:
        (length,) = buffer.extents
        if buffer.memory is Memory.REGISTER:
            return self.out.stack_slot(f"[{length} x {llvm_type(buffer.dtype)}]")
        is_tile = buffer.memory is Memory.SHARED and length * buffer.dtype.nbytes >= TILE_ALIGNMENT
        offset = round_up(self.scratch_used, TILE_ALIGNMENT if is_tile else 1)
        self.scratch_used = offset + round_up(length * buffer.dtype.nbytes, self.line_bytes)
        self.scratch_peak = max(self.scratch_peak, self.scratch_used)
        return self.out.pure(f"getelementptr i8, ptr %scratch, i64 {offset}")

    def counted_loop(self, var: Expr, extent: Expr, body: s.Block) -> None:
        out, count, counter = self.out, self.values.text(extent), self.out.stack_slot(llvm_type(i64))
        out.line(f"store i64 0, ptr {counter}")

        def trip() -> None:
            index = self.values.variables[var] = out.define(f"load i64, ptr {counter}")
            self.block(body)
            out.line(f"store i64 {out.define(f'add nuw nsw i64 {index}, 1')}, ptr {counter}")

        def condition() -> str:
            return out.define(f"icmp slt i64 {out.define(f'load i64, ptr {counter}')}, {count}")

        self.loop(condition, trip, cache(partial(_is_read_only, body)), isinstance(extent, Const) and extent.value > 0)

    def loop(
        self,
        condition: Callable[[], str],
        body: Callable[[], None],
        is_read_only: Callable[[], bool] = lambda: False,
        is_entered: bool = False,
    ) -> None:
        """Tested once before it and then at its foot, the form that LLVM's back end expects."""
        top, end = self.out.fresh("loop"), self.out.fresh("end")
        with self.out.loop(condition(), top, end, is_read_only, is_entered):
            self.enter(top)
            body()
            self.values.begin_statement()
            self.out.line(f"br i1 {condition()}, label {top}, label {end}")
        self.enter(end)

    def branch(self, condition: str, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        yes, no, end = (self.out.fresh(name) for name in ("then", "else", "end"))
        self.out.line(f"br i1 {condition}, label {yes}, label {no}")
        for label, body in ((yes, then), (no, otherwise)):
            with self.out.branch():
                self.enter(label)
                body()
                self.out.line(f"br label {end}")
        self.enter(end)

    def enter(self, label: str) -> None:
        self.out.label(label)
        self.values.memory.may_differ()
