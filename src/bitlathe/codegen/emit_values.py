"""LLVM text for expressions. Indices that unrolling makes constant are folded on the way."""

import hashlib
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import zip_longest
from typing import Final, TypeAlias

import numpy as np

from bitlathe.codegen.emit_memory import MemoryEmitter
from bitlathe.codegen.llvm_text import FunctionText, constant_vector, index_vector, literal, mangled
from bitlathe.codegen.machine import parses_assembly
from bitlathe.errors import InvalidIRError
from bitlathe.formats.codec import Array
from bitlathe.ir import expr as e
from bitlathe.ir.affine import bounds, conjuncts, run_start
from bitlathe.ir.expr import INDEX_ARITHMETIC, Expr, MathOp, Op
from bitlathe.ir.printer import show
from bitlathe.ir.types import DType, Kind, bf16, boolean, f16, f32, i32, i64, llvm_type, u32
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Operand: TypeAlias = str | int  # An int is a scalar integer that is known now.

_BYTE_MASK_LANES: Final = 32
_SIGN_BLIND: Final = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}
_EITHER_SIGN: Final = _SIGN_BLIND | {Op.SHL: "shl", Op.EQ: "icmp eq", Op.NE: "icmp ne"}
_UNSIGNED: Final = _EITHER_SIGN | {Op.SHR: "lshr", Op.LT: "icmp ult", Op.LE: "icmp ule"}
_OPCODES: Final = {
    Kind.BOOL: _UNSIGNED | {Op.ADD: "or", Op.MUL: "and"},
    Kind.UINT: _UNSIGNED | {Op.FLOOR_DIV: "udiv", Op.MOD: "urem"},
    Kind.INT: _EITHER_SIGN | {Op.SHR: "ashr", Op.LT: "icmp slt", Op.LE: "icmp sle"},
    Kind.FLOAT: {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv"}
    | {Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une"},
}
_FUNCTIONS: Final = {
    MathOp.SQRT: "sqrt",
    MathOp.FMA: "fma",
    MathOp.ROUND: "roundeven",
    MathOp.FLOOR: "floor",
    MathOp.CEIL: "ceil",
    MathOp.TRUNC: "trunc",
}
_FOLDED: Final[dict[Op, Callable[[int, int], int]]] = INDEX_ARITHMETIC | {
    Op.AND: int.__and__,
    Op.XOR: int.__xor__,
    Op.SHR: lambda x, y: x >> (y if y >= 0 else 64),
    Op.EQ: lambda x, y: int(x == y),
    Op.NE: lambda x, y: int(x != y),
}
_LANEWISE: Final[dict[Op, Callable[[Array, Array], Array]]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
}


class ValueEmitter:
    def __init__(self, out: FunctionText, target: Cpu | Gpu) -> None:
        self.out = out
        self._on_gpu, cpu = isinstance(target, Gpu), target if isinstance(target, Cpu) else None
        fuses = not cpu or cpu.family.fuses_multiply_add
        self._functions = _FUNCTIONS if fuses else _FUNCTIONS | {MathOp.FMA: "fmuladd"}
        self._lane_register = cpu and cpu.machine.family.architecture.lane_register
        self._parses_assembly = cpu is not None and parses_assembly(cpu)
        self.variables: dict[Expr, Operand] = {}
        self.memory = MemoryEmitter(out, self, self._on_gpu)
        self._known: dict[Expr, Operand] = {}

    def begin_statement(self) -> None:
        """Variables and registers may have changed since the last one."""
        self._known = {}

    def value(self, expr: Expr) -> Operand:
        value = self._known.get(expr)
        if value is None:
            value = self._known[expr] = self.variables[expr] if isinstance(expr, e.Var) else self._compute(expr)
        return value

    def text(self, expr: Expr, lanes: int | None = None) -> str:
        """The value of `expr`, broadcast to `lanes` if it is a scalar."""
        dtype = expr.dtype.vector(lanes) if lanes and lanes != expr.lanes else expr.dtype
        if isinstance(expr, e.Const):
            return literal(expr.value, dtype)
        value = self.value(expr)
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

    def _compute(self, expr: Expr) -> Operand:
        dtype, lanes = expr.dtype, expr.lanes
        match expr:  # The commonest come first.
            case e.Load():
                return self._load(expr)
            case e.Binary():
                return self._arithmetic(expr)
            case e.Const(value):
                return value if isinstance(value, int) else literal(value, dtype)
            case e.Call(intrinsic, operands):
                return self._call(intrinsic, operands)
            case e.Iota(count):
                return index_vector(range(count), "i64")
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
            case e.Bitcast(e.Load(_, (index,), None) as place) if lanes == 1 and run_start(index) is not None:
                # Some back ends would widen its few lanes, and narrow them again.
                return self.memory.load(place, dtype)
            case e.Bitcast(source):
                return self.out.pure(f"bitcast {self.typed(source, source.lanes)} to {llvm_type(dtype)}")
            case e.Broadcast(source, count):
                return self.text(source, count)
            case e.Pick(sources, positions):
                return self._pick(sources, positions)
            case e.Fold(op, source):
                return self._fold(op, source)
            case e.Lookup():
                return self._lookup(expr)
            case e.Address(element):
                return self.memory.integer_address(element)
        raise InvalidIRError(f"{show(expr)} was not lowered")

    def _load(self, place: e.Load) -> Operand:
        buffer, (index,), mask = place.buffer, place.indices, place.mask
        if mask is None and isinstance(index, e.Broadcast):
            return self.text(buffer[index.source], place.lanes)
        if mask is not None and index.lanes < mask.lanes and place.lanes.bit_count() == 1:
            return self.value(e.select(mask, e.Load(buffer, (index,), e.Fold(Op.OR, mask)), 0))
        return self.memory.load(place, place.dtype)

    def _arithmetic(self, expr: e.Binary) -> Operand:
        op, a, b, dtype, lanes = expr.op, expr.a, expr.b, expr.dtype, expr.lanes
        if lanes > 1 and (known := self._known_lanes(expr)) is not None:  # LLVM can then fold a mask of it.
            return index_vector(known.tolist(), "i64")
        if op is Op.AND and dtype.scalar == boolean and lanes >= _BYTE_MASK_LANES and self._is_partly_known(expr):
            # Joined as bytes, with AVX2, such a mask lets LLVM 22 load lanes that its constant part excludes.
            words = (e.select(part, e.lift(-1, i32), 0) for part in conjuncts(expr))
            return self.value(reduce(operator.and_, words) < 0)
        x, y = self.value(a), self.value(b)
        if isinstance(x, int) and isinstance(y, int) and op in _FOLDED:
            folded = _FOLDED[op](x, y)
            if op.compares or dtype.holds(folded, folded):
                return folded
        if op in (Op.FLOOR_DIV, Op.MOD):
            return self._division(op, a, b)
        if op in (Op.SHL, Op.SHR) and not self._is_between(b, 0, dtype.bits - 1):
            return self._long_shift(op, a, b)
        if op in (Op.NAN_MIN, Op.NAN_MAX) and isinstance(b, e.Const) and b.value == b.value:
            op, a, b = Op.MIN if op is Op.NAN_MIN else Op.MAX, b, a  # These pass a NaN on their right.
        return self._binary(op, a.dtype.vector(lanes), self.text(a, lanes), self.text(b, lanes))

    def _is_partly_known(self, mask: Expr) -> bool:
        tests = (part for part in conjuncts(mask) if isinstance(part, e.Binary) and part.lanes > 1)
        return any(all(self._known_lanes(side) is not None for side in test.children) for test in tests)

    def _known_lanes(self, index: Expr) -> Array | None:
        """The lanes of an index, if they are known now."""
        match index:
            case e.Iota(count):
                return np.arange(count)
            case e.Binary(op, a, b) if index.lanes > 1 and a.dtype.scalar == i64 and op in _LANEWISE:
                x, y = self._known_lanes(a), self._known_lanes(b)
                return None if x is None or y is None else _LANEWISE[op](x, y)
        return np.array([known]) if index.lanes == 1 and isinstance(known := self.value(index), int) else None

    def _binary(self, op: Op, dtype: DType, a: str, b: str) -> str:
        type, mask = llvm_type(dtype), llvm_type(boolean.vector(dtype.lanes))

        def a_if(condition: str, otherwise: str) -> str:
            return self._pure(dtype, f"select {mask} {condition}, {type} {a}, {type} {otherwise}")

        if op in (Op.NAN_MIN, Op.NAN_MAX):
            chosen = self._binary(Op.MIN if op is Op.NAN_MIN else Op.MAX, dtype, a, b)
            return a_if(self._binary(Op.NE, dtype, a, a), chosen) if dtype.is_float else chosen
        if op in (Op.MIN, Op.MAX):
            return a_if(self._binary(Op.LT, dtype, *((a, b) if op is Op.MIN else (b, a))), b)
        return self._pure(dtype, f"{_OPCODES[dtype.kind][op]} {type} {a}, {b}")

    def _pure(self, dtype: DType, instruction: str) -> str:
        """Indices and masks leave the loops that they do not depend on. Data stays, since registers are budgeted."""
        return self.out.pure(instruction, hoist=dtype.scalar in (i64, boolean))

    def _is_between(self, integer: Expr, low: int, high: int) -> bool:
        if isinstance(known := self.value(integer), int):
            return low <= known <= high
        if isinstance(integer, e.Cast) and integer.dtype.holds(low, high):
            integer = integer.source
        return low <= bounds(integer).low and bounds(integer).high <= high

    def _opaque(self, dtype: DType, value: Operand) -> Expr:
        """An expression for a value that has been written already."""
        name = e.Var("written", dtype)
        self.variables[name] = value
        return name

    def _long_shift(self, op: Op, a: Expr, count: Expr) -> Operand:
        """A shift whose count may reach the type's width, where LLVM's own is undefined."""
        dtype, last = a.dtype.vector(max(a.lanes, count.lanes)), a.dtype.bits - 1
        fits = count.cast(DType(Kind.UINT, dtype.bits)) <= last
        operands = (self.text(operand, dtype.lanes) for operand in (a, e.select(fits, count, last)))
        shifted = self._opaque(dtype, self._binary(op, dtype, *operands))
        return self.value(shifted if op is Op.SHR and dtype.kind is Kind.INT else e.select(fits, shifted, 0))

    def _division(self, op: Op, a: Expr, b: Expr) -> Operand:
        """Divide without a trap. The processor has one for a divisor of zero, and for the least integer over -1."""
        if self._is_between(b, 1, (1 << b.dtype.bits - 1) - 1):
            return self._floor_division(op, a, b)
        may_be_negative = b.dtype.kind is Kind.INT and bounds(b).low < 0
        is_special = b.equals(0) | b.equals(-1) if may_be_negative else b.equals(0)
        result = self._floor_division(op, a, e.select(is_special, 1, b))
        if op is Op.MOD:
            return result
        quotient = self._opaque(a.dtype.vector(max(a.lanes, b.lanes)), result)
        return self.value(e.select(is_special, a * b, quotient))

    def _floor_division(self, op: Op, a: Expr, b: Expr) -> Operand:
        divisor, dtype = self.value(b), a.dtype.vector(max(a.lanes, b.lanes))
        if isinstance(divisor, int) and divisor > 0 and divisor.bit_count() == 1:
            return self.value(a & divisor - 1 if op is Op.MOD else a >> divisor.bit_length() - 1)
        operands = f"{self.typed(a, dtype.lanes)}, {self.text(b, dtype.lanes)}"
        if dtype.kind is Kind.UINT or (bounds(a).low >= 0 and bounds(b).low >= 0):
            if self._on_gpu and max(bounds(a).high, bounds(b).high) < 1 << 32:  # It has no divider of 64 bits.
                narrow = f"{self.typed(a.cast(u32), dtype.lanes)}, {self.text(b.cast(u32), dtype.lanes)}"
                result = self.out.pure(f"{_OPCODES[Kind.UINT][op]} {narrow}")
                return self.value(self._opaque(u32.vector(dtype.lanes), result).cast(i64))
            return self._pure(dtype, f"{_OPCODES[Kind.UINT][op]} {operands}")
        truncated = self._opaque(dtype, self._pure(dtype, f"sdiv {operands}"))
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
        if origin.scalar == f32 and to.is_float and to.bits == 16:
            return self.out.pure(f"bitcast {half} {self.out.pure(f'fptrunc {operand} to {half}')} to {result}")
        if origin.is_float and not to.is_float:  # Unless frozen, a result that does not fit poisons all that uses it.
            whole = self._pure(to, f"{'fptosi' if to.kind is Kind.INT else 'fptoui'} {operand} to {result}")
            return self._pure(to, f"freeze {result} {whole}")
        if origin.is_float:
            opcode = "fpext" if to.bits > origin.bits else "fptrunc"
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
            # Only where LLVM sees the instructions can it drop an addition to a sum that is still zero.
            is_fresh = arguments[:1] == [literal(0, dtype) for dtype in intrinsic.operands[:1] if not dtype.is_float]
            spelling = (self._parses_assembly and not is_fresh and intrinsic.assembly) or intrinsic.llvm
            for line in spelling.format(*arguments, out=result, slot=slot).strip().splitlines():
                self.out.line(line.strip())
            return result

        self.out.declarations |= dict.fromkeys(intrinsic.declarations)
        if intrinsic.meaning is not None or intrinsic.is_pure:
            return self.out.once(f"{id(intrinsic)} {arguments}", write)
        if intrinsic.changes_memory:
            self.memory.may_differ()
        return write()

    def _lookup(self, lookup: e.Lookup) -> str:
        """Lane by lane, from a constant in memory."""
        entry, type, lanes = llvm_type(lookup.type), llvm_type(lookup.dtype), lookup.lanes
        table = f"@table.{entry}.{hashlib.sha256(lookup.table).hexdigest()[:16]}"
        entries = _constant_array(lookup.table, lookup.type)
        self.out.declarations[f"{table} = private unnamed_addr constant {entries}"] = None
        indices, vector = self.typed(lookup.index.cast(i32), lanes), "poison"
        for lane, index in enumerate(self._lanes(indices, lanes) if lanes > 1 else [indices]):
            pointer = self.out.pure(f"getelementptr {entry}, ptr {table}, {index}")
            value = self.out.pure(f"load {entry}, ptr {pointer}")
            vector = (
                self.out.pure(f"insertelement {type} {vector}, {entry} {value}, i32 {lane}") if lanes > 1 else value
            )
        return vector

    def _lanes(self, indices: str, lanes: int) -> list[str]:
        """Each of a vector of i32. A CPU loads them back from the stack, which takes the fewest instructions."""
        out, type = self.out, llvm_type(i32.vector(lanes))
        if self._on_gpu:
            return [f"i32 {out.pure(f'extractelement {indices}, i32 {lane}')}" for lane in range(lanes)]

        def write() -> str:
            slot, names = out.once(f"slot {type}", lambda: out.stack_slot(type)), [out.fresh("v") for _ in range(lanes)]
            out.line(f"store volatile {indices}, ptr {slot}")
            for lane, name in enumerate(names):
                out.line(f"{name} = load volatile i32, ptr {out.pure(f'getelementptr i32, ptr {slot}, i64 {lane}')}")
            return ",".join(f"i64 {out.pure(f'zext i32 {name} to i64')}" for name in names)

        return out.once(f"lanes {indices}", write).split(",")


@lru_cache(maxsize=16)  # A codebook is long, and every step of a product looks in it.
def _constant_array(table: bytes, dtype: DType) -> str:
    entries = np.frombuffer(table, dtype.numpy)
    return f"[{len(entries)} x {llvm_type(dtype)}] {constant_vector(entries, dtype, '[]')}"
