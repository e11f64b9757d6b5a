"""LLVM text for expressions and memory accesses. Indices that unrolling makes constant are folded on the way."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Final, TypeAlias

from bitlathe.codegen.llvm_text import FunctionText, constant_vector, index_vector, literal, llvm_type, mangled
from bitlathe.codegen.machine import parses_assembly
from bitlathe.errors import InvalidIRError
from bitlathe.ir import expr as e
from bitlathe.ir.affine import Sum, bounds, lane_stride
from bitlathe.ir.expr import INDEX_ARITHMETIC, Buffer, Expr, MathOp, Memory, Op
from bitlathe.ir.printer import show
from bitlathe.ir.types import DType, Kind, bf16, boolean, f16, f32, i32, i64, u32
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Operand: TypeAlias = str | int  # An int is a scalar integer that is known now.

_SIGN_BLIND: Final = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}
_EITHER_SIGN: Final = _SIGN_BLIND | {Op.SHL: "shl", Op.EQ: "icmp eq", Op.NE: "icmp ne"}
_UNSIGNED: Final = _EITHER_SIGN | {Op.SHR: "lshr", Op.LT: "icmp ult", Op.LE: "icmp ule"}
_OPCODES: Final = {
    Kind.BOOL: _UNSIGNED,
    Kind.UINT: _UNSIGNED | {Op.FLOOR_DIV: "udiv", Op.MOD: "urem"},
    Kind.INT: _EITHER_SIGN | {Op.SHR: "ashr", Op.LT: "icmp slt", Op.LE: "icmp sle"},
    Kind.FLOAT: {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv"}
    | {Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une"},
}
_FOLDED: Final[dict[Op, Callable[[int, int], int]]] = INDEX_ARITHMETIC | {
    Op.AND: int.__and__,
    Op.XOR: int.__xor__,
    Op.SHR: int.__rshift__,
    Op.EQ: lambda x, y: int(x == y),
    Op.NE: lambda x, y: int(x != y),
}
ADDRESS_SPACES: Final = {Memory.GLOBAL: "ptr addrspace(1)", Memory.SHARED: "ptr addrspace(3)"}  # A GPU's.


class ValueEmitter:
    def __init__(self, out: FunctionText, target: Cpu | Gpu) -> None:
        self.out = out
        self._on_gpu, cpu = isinstance(target, Gpu), target if isinstance(target, Cpu) else None
        fuses = not cpu or cpu.family.fuses_multiply_add
        self._functions = {MathOp.SQRT: "sqrt", MathOp.FMA: "fma" if fuses else "fmuladd"}
        self._lane_register = cpu and cpu.machine.family.architecture.lane_register
        self._parses_assembly = cpu is not None and parses_assembly(cpu)
        self.variables: dict[Expr, Operand] = {}
        self.pointers: dict[Buffer, str] = {}
        self.declarations: dict[str, None] = {}
        self._known: dict[Expr, Operand] = {}
        self._loaded: dict[Memory, dict[str, str]] = {}

    def begin_statement(self) -> None:
        """Variables and registers may have changed since the last one."""
        self._known = {}

    def memory_may_differ(self) -> None:
        self._loaded = {}

    def _forget(self, written: Buffer) -> None:
        """Memories of different kinds never overlap."""
        self._loaded.pop(written.memory, None)

    def value(self, expr: Expr) -> Operand:
        if expr not in self._known:
            self._known[expr] = self._compute(expr)
        return self._known[expr]

    def text(self, expr: Expr, lanes: int | None = None) -> str:
        """The value of `expr`, broadcast to `lanes` if it is a scalar."""
        value, dtype = self.value(expr), expr.dtype.vector(lanes or expr.lanes)
        if isinstance(expr, e.Const):
            return literal(expr.value, dtype)
        if isinstance(value, int):
            return literal(value, dtype)
        if dtype.lanes == expr.lanes:
            return value
        vector = llvm_type(dtype)
        first = self._pure(dtype, f"insertelement {vector} poison, {llvm_type(expr.dtype)} {value}, i32 0")
        if self._lane_register and (dtype.bits, dtype.nbytes) == (32, 16):
            # Or LLVM would broadcast as it loads, which takes a turn on a vector unit.
            pin = f'asm "", "={self._lane_register},0"({vector} {first}) memory(none) nounwind'
            first = self.out.pure(f"call {vector} {pin}")
        return self._pure(dtype, f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def typed(self, expr: Expr, lanes: int) -> str:
        return f"{llvm_type(expr.dtype.vector(lanes))} {self.text(expr, lanes)}"

    def store(self, place: e.Load, value: Expr) -> None:
        data = self.typed(value, place.lanes)
        if elements := _strided_elements(place):
            for lane, element in enumerate(elements):
                scalar = self.out.pure(f"extractelement {data}, i32 {lane}")
                pointer, _ = self._pointer(element)
                self.out.line(f"store {llvm_type(element.dtype)} {scalar}, {pointer}, align {self._alignment(place)}")
            self._forget(place.buffer)
            return
        pointer, is_contiguous = self._pointer(place)
        if is_contiguous and place.mask is None:
            self.out.line(f"store {data}, {pointer}, align {self._alignment(place)}")
        else:
            self.out.line(
                f"call void {self._masked_call(place, pointer, 'store' if is_contiguous else 'scatter', data)}"
            )
        self._forget(place.buffer)

    def address(self, buffer: Buffer, index: Expr) -> str:
        """Terms are added from the outermost loop inwards. The constant comes last, and is free as a displacement."""
        total, pointer, element = _sum(index), self.pointers[buffer], llvm_type(buffer.dtype)
        displacement, offsets = total.constant, dict[int, str]()
        for term, weight in total.terms.items():
            value = self.value(term)
            if isinstance(value, int):
                displacement += value * weight
                continue
            scaled = value if weight == 1 else self.out.pure(f"mul nsw i64 {value}, {weight}", hoist=True)
            if others := offsets.get(depth := self.out.depth(value)):
                scaled = self.out.pure(f"add nsw i64 {others}, {scaled}", hoist=True)
            offsets[depth] = scaled
        for depth in sorted(offsets):
            pointer = self.out.pure(f"getelementptr {element}, ptr {pointer}, i64 {offsets[depth]}", hoist=True)
        return self.out.pure(f"getelementptr {element}, ptr {pointer}, i64 {displacement}") if displacement else pointer

    def _compute(self, expr: Expr) -> Operand:
        dtype, lanes = expr.dtype, expr.lanes
        match expr:
            case e.Const(value):
                return value if isinstance(value, int) else literal(value, dtype)
            case e.Var():
                return self.variables[expr]
            case e.Iota(count):
                return index_vector(range(count), "i64")
            case e.Binary(op, a, b):
                if op in (Op.FLOOR_DIV, Op.MOD) and b.lanes > 1:  # A masked lane holds zero, and must not trap.
                    b = e.select(b.equals(0), 1, b)
                x, y = self.value(a), self.value(b)
                if isinstance(x, int) and isinstance(y, int) and op in _FOLDED:
                    folded = _FOLDED[op](x, y)
                    if op.compares or dtype.holds(folded, folded):
                        return folded
                if dtype.kind is Kind.INT and op in (Op.FLOOR_DIV, Op.MOD):
                    return self._floor_division(op, a, b)
                return self._binary(op, a.dtype.vector(lanes), self.text(a, lanes), self.text(b, lanes))
            case e.Math(function, operands) if function in self._functions:
                arguments = ", ".join(self.typed(operand, lanes) for operand in operands)
                name = f"@llvm.{self._functions[function]}.{mangled(dtype)}"
                return self.out.pure(f"call {llvm_type(dtype)} {name}({arguments})")
            case e.Select(condition, if_true, if_false):
                if isinstance(known := self.value(condition), int):
                    return self.text(if_true if known else if_false, lanes)
                choices = f"{self.typed(if_true, lanes)}, {self.typed(if_false, lanes)}"
                return self._pure(dtype, f"select {self.typed(condition, condition.lanes)}, {choices}")
            case e.Cast(source):
                return self._cast(source, dtype)
            case e.Bitcast(e.Load(_, (index,), None) as place) if lanes == 1 and _run_start(index) is not None:
                return self._load(place, dtype)  # Some back ends would widen its few lanes, and narrow them again.
            case e.Bitcast(source):
                return self.out.pure(f"bitcast {self.typed(source, source.lanes)} to {llvm_type(dtype)}")
            case e.Broadcast(source, count):
                return self.text(source, count)
            case e.Pick(sources, positions):
                return self._pick(sources, positions)
            case e.Fold(op, source):
                return self._fold(op, source)
            case e.Load(buffer, (e.Broadcast(index),), None):
                return self.text(buffer[index], lanes)
            case e.Load():
                return self._load(expr, dtype)
            case e.Lookup():
                return self._lookup(expr)
            case e.Address(element):
                pointer = f"ptr {self.address(element.buffer, element.indices[0])}"
                if self._on_gpu and (space := ADDRESS_SPACES.get(element.buffer.memory)):
                    pointer = f"{space} {self.out.pure(f'addrspacecast {pointer} to {space}')}"
                return self.out.pure(f"ptrtoint {pointer} to i64")
            case e.Call(intrinsic, operands):
                return self._call(intrinsic, operands)
        raise InvalidIRError(f"{show(expr)} was not lowered")

    def _binary(self, op: Op, dtype: DType, a: str, b: str) -> str:
        type = llvm_type(dtype)
        if op in (Op.MIN, Op.MAX):
            first = self._binary(Op.LT, dtype, *((a, b) if op is Op.MIN else (b, a)))
            return self._pure(dtype, f"select {llvm_type(boolean.vector(dtype.lanes))} {first}, {type} {a}, {type} {b}")
        return self._pure(dtype, f"{_OPCODES[dtype.kind][op]} {type} {a}, {b}")

    def _pure(self, dtype: DType, instruction: str) -> str:
        """Indices and masks leave the loops that they do not depend on. Data stays, since registers are budgeted."""
        return self.out.pure(instruction, hoist=dtype.scalar in (i64, boolean))

    def _floor_division(self, op: Op, a: Expr, b: Expr) -> Operand:
        divisor, lanes = self.value(b), max(a.lanes, b.lanes)
        if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
            return self.value(a & divisor - 1 if op is Op.MOD else a >> divisor.bit_length() - 1)
        operands = f"{self.typed(a, lanes)}, {self.text(b, lanes)}"
        cannot_trap = isinstance(divisor, int) and divisor > 0
        if bounds(a).low >= 0 and bounds(b).low >= 0:
            if self._on_gpu and max(bounds(a).high, bounds(b).high) < 1 << 32:  # It has no divider of 64 bits.
                return self.value(e.binary(op, a.cast(u32), b.cast(u32)).cast(i64))
            return self.out.pure(f"{_OPCODES[Kind.UINT][op]} {operands}", hoist=cannot_trap)
        truncated = e.Var("truncated", a.dtype.vector(lanes))
        self.variables[truncated] = self.out.pure(f"sdiv {operands}", hoist=cannot_trap)
        rest = a - truncated * b
        quotient = truncated - (rest.differs(0) & ((rest ^ b) < 0)).cast(a.dtype)
        return self.value(a - quotient * b if op is Op.MOD else quotient)

    def _cast(self, source: Expr, to: DType) -> Operand:
        value, origin = self.value(source), source.dtype
        if isinstance(value, int) and to.is_integer and to.holds(value, value):
            return value
        operand, result = self.typed(source, source.lanes), llvm_type(to)
        half = llvm_type(f16.vector(to.lanes)).replace("i16", "bfloat" if to.scalar == bf16 else "half")
        if (origin.scalar, to.scalar) == (f16, f32):
            return self.out.pure(f"fpext {half} {self.out.pure(f'bitcast {operand} to {half}')} to {result}")
        if origin.scalar == f32 and to.is_float:
            return self.out.pure(f"bitcast {half} {self.out.pure(f'fptrunc {operand} to {half}')} to {result}")
        if origin.is_float:
            opcode = "fptosi" if to.kind is Kind.INT else "fptoui"
        elif to.is_float:
            opcode = "sitofp" if origin.kind is Kind.INT else "uitofp"
        elif to.bits > origin.bits:
            opcode = "sext" if origin.kind is Kind.INT else "zext"
        else:
            opcode = "trunc" if to.bits < origin.bits else "bitcast"
        return self._pure(to, f"{opcode} {operand} to {result}")

    def _pick(self, sources: tuple[Expr, ...], positions: Sequence[int]) -> str:
        """LLVM picks from two vectors at a time."""
        values, dtype = [self.text(source) for source in sources], sources[0].dtype
        while len(values) > 2:
            pairs = zip_longest(values[::2], values[1::2], fillvalue="poison")
            values = [self._shuffle(dtype, range(2 * dtype.lanes), *pair) for pair in pairs]
            dtype = dtype.vector(2 * dtype.lanes)
        return self._shuffle(dtype, positions, *values)

    def _shuffle(self, dtype: DType, positions: Sequence[int], first: str, second: str = "poison") -> str:
        type, count = llvm_type(dtype), len(positions)
        if count == 1:
            vector = first if positions[0] < dtype.lanes else second
            return self.out.pure(f"extractelement {type} {vector}, i32 {positions[0] % dtype.lanes}")
        selector = f"<{count} x i32> {index_vector(positions, 'i32')}"
        return self.out.pure(f"shufflevector {type} {first}, {type} {second}, {selector}")

    def _fold(self, op: Op, source: Expr) -> str:
        value, dtype = self.text(source), source.dtype
        while dtype.lanes > 1:
            half = dtype.lanes // 2
            low, high = (self._shuffle(dtype, range(first, first + half), value) for first in (0, half))
            dtype = dtype.vector(half)
            value = self._binary(op, dtype, low, high)
        return value

    def _call(self, intrinsic: e.Intrinsic, operands: tuple[Expr, ...]) -> str:
        arguments = [self.text(operand) for operand in operands]

        def write() -> str:
            result = self.out.fresh("v")
            slot = self.out.stack_slot(llvm_type(intrinsic.operands[0])) if "{slot}" in intrinsic.llvm else ""
            spelling = (self._parses_assembly and intrinsic.assembly) or intrinsic.llvm
            for line in spelling.format(*arguments, out=result, slot=slot).strip().splitlines():
                self.out.line(line.strip())
            return result

        self.declarations |= dict.fromkeys(intrinsic.declarations)
        if intrinsic.meaning is not None:
            return self.out.once(f"{id(intrinsic)} {arguments}", write)
        if intrinsic.changes_memory:
            self.memory_may_differ()
        return write()

    def _load(self, place: e.Load, dtype: DType) -> str:
        type = llvm_type(dtype)
        if elements := _strided_elements(place):
            vector = "poison"
            for lane, element in enumerate(elements):
                vector = self.out.pure(f"insertelement {type} {vector}, {self.typed(element, 1)}, i32 {lane}")
            return vector
        pointer, is_contiguous = self._pointer(place)
        if is_contiguous and place.mask is None:
            instruction = f"load {type}, {pointer}, align {self._alignment(place)}"
        else:
            instruction = f"call {type} {self._masked_call(place, pointer, 'load' if is_contiguous else 'gather')}"
        if place.buffer.memory is Memory.REGISTER:
            return self.out.define(instruction)
        loaded = self._loaded.setdefault(place.buffer.memory, {})
        if instruction not in loaded:
            loaded[instruction] = self.out.define(instruction)
        return loaded[instruction]

    def _lookup(self, lookup: e.Lookup) -> str:
        """Lane by lane, from a constant in memory."""
        entry, type, lanes = llvm_type(lookup.type), llvm_type(lookup.dtype), lookup.lanes
        table = f"@table.{entry}.{hashlib.sha256(lookup.table).hexdigest()[:16]}"
        entries = constant_vector(lookup.entries, lookup.type, "[]")
        self.declarations[f"{table} = private unnamed_addr constant [{len(lookup.entries)} x {entry}] {entries}"] = None
        indices, vector = self.typed(lookup.index.cast(i32), lanes), "poison"
        for lane in range(lanes):
            index = f"i32 {self.out.pure(f'extractelement {indices}, i32 {lane}')}" if lanes > 1 else indices
            pointer = self.out.pure(f"getelementptr {entry}, ptr {table}, {index}")
            value = self.out.pure(f"load {entry}, ptr {pointer}")
            vector = (
                self.out.pure(f"insertelement {type} {vector}, {entry} {value}, i32 {lane}") if lanes > 1 else value
            )
        return vector

    def _pointer(self, place: e.Load) -> tuple[str, bool]:
        """One typed pointer if the lanes are contiguous, else a vector of them."""
        buffer, (index,) = place.buffer, place.indices
        if place.lanes == buffer.dtype.lanes:
            return f"ptr {self.address(buffer, index)}", True
        if (first := _run_start(index)) is not None:
            return f"ptr {self.address(buffer, first)}", True
        offsets = self.typed(index, place.lanes)
        pointers = self.out.pure(f"getelementptr {llvm_type(buffer.dtype)}, ptr {self.pointers[buffer]}, {offsets}")
        return f"<{place.lanes} x ptr> {pointers}", False

    def _alignment(self, place: e.Load) -> int:
        return max(place.dtype.bits // 8, _proven_alignment(place) if self._on_gpu else 1)

    def _masked_call(self, place: e.Load, pointer: str, name: str, data: str | None = None) -> str:
        if place.lanes == 1:
            raise InvalidIRError(f"{show(place)} masks a scalar; it needs a branch")
        pointer_type, _, address = pointer.rpartition(" ")
        mask = self.typed(e.lift(1, boolean) if place.mask is None else place.mask, place.lanes)
        arguments = f"{pointer_type} align {self._alignment(place)} {address}, {mask}"
        arguments = f"{data}, {arguments}" if data else f"{arguments}, {llvm_type(place.dtype)} zeroinitializer"
        suffix = "p0" if pointer_type == "ptr" else f"v{place.lanes}p0"
        return f"@llvm.masked.{name}.{mangled(place.dtype)}.{suffix}({arguments})"


@lru_cache(maxsize=1 << 10)
def _strided_elements(place: e.Load) -> tuple[e.Load, ...]:
    """Lanes a constant apart are cheaper one by one, each at a displacement, than by a vector of addresses."""
    form = _lane_stride(place.indices[0]) if place.mask is None and place.indices[0].lanes > 1 else None
    if form is None or form[1] == 1:
        return ()
    return tuple(place.buffer[form[0] + lane * form[1]] for lane in range(place.lanes))


def _run_start(index: Expr) -> Expr | None:
    """The first lane's, if the others follow it."""
    form = _lane_stride(index)
    return form[0] if form and form[1] == 1 else None


@lru_cache(maxsize=1 << 10)
def _proven_alignment(place: e.Load) -> int:
    """A GPU reads a vector in one piece only if it is aligned."""
    if place.buffer.strides is not None or (first := _run_start(place.indices[0])) is None:
        return 1
    start = _sum(first)
    return math.gcd(math.gcd(start.constant, *start.terms.values()) * place.buffer.dtype.nbytes, 16)


# An unrolled body asks about the same index once per copy.
_sum = lru_cache(maxsize=1 << 10)(Sum.of)
_lane_stride = lru_cache(maxsize=1 << 10)(lane_stride)
