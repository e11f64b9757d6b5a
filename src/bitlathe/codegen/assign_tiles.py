"""Register allocation for a tile unit such as AMX: from arrays of long vectors to its numbered registers.

    sums[i] = 0                              configure_tiles()
    weights[j] = panel[step, j]              zero_tile(i)
    sums[i] = tdpbsud(sums[i], ...)    ->    load_tile(4 + j, address(panel[step, j]), 64)
    totals[...] = sums[i]                    tdpbsud(i, 4 + j, ...)
                                             store_tile(i, address(totals[...]), 64)

LLVM could allocate them, but it gives a register one shape for a whole function, and ends the process if it runs out.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from bitlathe.ir.affine import Sum, run_start
from bitlathe.ir.builder import Builder
from bitlathe.ir.effects import effect
from bitlathe.ir.expr import Address, Bitcast, Buffer, Call, Const, Expr, Intrinsic, Load, Memory, Pick
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, LoopKind, Stmt, Store
from bitlathe.ir.walk import loads, rewrite, walk
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction, InstructionOperand, TileUnit


@dataclass(frozen=True, slots=True)
class _Bank:
    """The tile registers that hold one array."""

    instruction: Instruction
    unit: TileUnit
    first: int
    row_bytes: int


def assign_tiles(kernel: Kernel, target: Cpu) -> Kernel:
    instructions = {each.apply: each for each in target.family.tall_instructions}
    assigned: dict[Buffer, _Bank] = {}
    for call in walk(*kernel.body):
        if isinstance(call, Call) and (instruction := instructions.get(call.intrinsic)) and (unit := instruction.tiles):
            first = 0
            for place, (operand, count) in zip(call.operands, _bank_sizes(instruction, unit), strict=True):
                assert isinstance(place, Load) and place.buffer.extents[0] <= count, "the operands must fit the tiles"
                assigned[place.buffer] = _Bank(instruction, unit, first, operand.vector.nbytes // operand.vectors)
                first += count
    configured = replace(kernel, body=_configured(kernel.body, assigned))
    return rewrite(configured, statement=lambda stmt: _lowered(stmt, assigned))


def _bank_sizes(instruction: Instruction, unit: TileUnit) -> list[tuple[InstructionOperand, int]]:
    return [(instruction.sums, unit.side**2), (instruction.weights, unit.side), (instruction.activations, unit.side)]


def _configured(block: Block, assigned: dict[Buffer, _Bank]) -> Block:
    """Add the tiles' configuration, which is slow and clears them, around the outermost loop that needs only one."""

    def around(statements: Block, bank: _Bank) -> Block:
        k, sizes = Builder(), _bank_sizes(bank.instruction, bank.unit)
        k.run(bank.unit.configure([operand for operand, count in sizes for _ in range(count)])())
        for stmt in statements:
            k.add(stmt)
        k.run(bank.unit.release())
        return k.block()

    def within(stmt: Stmt) -> Block:
        used = {bank.instruction: bank for place in loads(stmt) if (bank := assigned.get(place.buffer))}
        match stmt:
            case For(kind=LoopKind.SERIAL) if len(used) == 1:
                return around((stmt,), *used.values())
            case For(body=body) if used:
                return (replace(stmt, body=_configured(body, assigned)),)
            case If(condition, then, otherwise) if used:
                return (If(condition, _configured(then, assigned), _configured(otherwise, assigned)),)
        return (stmt,)

    if held := [assigned[stmt.buffer] for stmt in block if isinstance(stmt, Allocate) and stmt.buffer in assigned]:
        return around(block, held[0])
    return tuple(new for stmt in block for new in within(stmt))


def _lowered(stmt: Stmt, assigned: dict[Buffer, _Bank]) -> Stmt | Block:
    def number(place: Expr) -> Expr:
        assert isinstance(place, Load)
        return place.indices[0] + assigned[place.buffer].first

    k = Builder()
    match stmt:
        case Allocate(buffer) if buffer in assigned:
            pass
        case Store(place, Call(intrinsic, operands)) if (bank := assigned.get(place.buffer)) and (
            intrinsic is bank.instruction.apply
        ):
            assert operands[0] is place, "a tile accumulates in place"
            k.run(_by_number(bank.instruction)(*map(number, operands)))
        case Store(place, Const(0)) if bank := assigned.get(place.buffer):
            k.run(bank.unit.zero(number(place)))
        case Store(place, value) if bank := assigned.get(place.buffer):
            if not (rows := _rows_in_memory(value, bank.row_bytes)):
                computed = k.scratch("tile", place.dtype, 1)[0]
                k.store(computed, value)
                rows = Address(computed), bank.row_bytes
            k.run(bank.unit.load(number(place), *rows))
        case Store(place, Load(buffer) as value) if bank := assigned.get(buffer):
            rows = _rows_in_memory(place, bank.row_bytes)
            assert rows, "a tile is stored to rows of memory"
            k.run(bank.unit.store(number(value), *rows))
        case _:
            return stmt
    return k.block()


def _rows_in_memory(value: Expr, row_bytes: int) -> tuple[Expr, int] | None:
    """The address of a tile's first row and its stride in bytes, if the value is only a load of evenly spaced rows."""
    if not (isinstance(value, Pick) and value.only_joins and value.sources[0].dtype.nbytes == row_bytes):
        return (Address(start), row_bytes) if (start := _start(value)) is not None else None
    starts = [start for source in value.sources if (start := _start(source)) is not None]
    if len(starts) < len(value.sources) or len({start.buffer for start in starts}) > 1:
        return None
    first, *others = (Sum.of(b.indices[0] - a.indices[0]) for a, b in pairwise(starts))
    if first.terms or any(other != first for other in others):
        return None
    return Address(starts[0]), first.constant * starts[0].dtype.nbytes


def _start(value: Expr) -> Load | None:
    """The first element of a contiguous read."""
    match value:
        case Bitcast(source):
            return _start(source)
        case Load(buffer, (index,), None) if buffer.memory is not Memory.REGISTER:
            first = run_start(index) if index.lanes > 1 else index
            return None if first is None else buffer[first]
    return None


@cache
def _by_number(instruction: Instruction) -> Intrinsic:
    return effect(instruction.name, 3, (), instruction.llvm)
