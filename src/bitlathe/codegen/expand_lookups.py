"""Look-ups as the target's shuffles if the table is short, or else lane by lane. The emitter gathers what is left."""

from functools import lru_cache

import numpy as np

from bitlathe.codegen.llvm_text import constant_vector
from bitlathe.ir.expr import Expr, Intrinsic, Lookup, join, lookup, pick, select
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import DType, Kind, llvm_type, u32, u64
from bitlathe.ir.walk import rewrite
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Shuffle


def expand_lookups(kernel: Kernel, target: Cpu) -> Kernel:
    nbytes = target.family.vector_bytes

    def expand(expr: Expr) -> Expr:
        if not isinstance(expr, Lookup):
            return expr
        if expr.dtype.nbytes == nbytes and (shuffle := target.shuffle(expr.type, len(expr.entries))):
            return _tree(shuffle, expr.table, expr.index)
        is_whole = expr.index.dtype.bits == 32 and expr.index.dtype.nbytes == nbytes
        return _by_extraction(expr) if is_whole and target.machine.family.extracts_lanes else expr

    return rewrite(kernel, expand)


def _by_extraction(expr: Lookup) -> Expr:
    """Indices leave their vector two at a time. Wide entries are broadcast as they load, and then blended.

    Those come in the order in which one shuffle within 16 bytes gives all their lower or upper halves.
    """
    pairs, lanes = _opaque(expr.index.bitcast(u64)), range(expr.lanes)
    indices = [_opaque(pick(pairs, [lane // 2])) >> lane % 2 * 32 & 0xFFFFFFFF for lane in lanes]
    entries = [lookup(expr.entries, index.cast(u32)) for index in indices]
    if expr.type.bits < 64:
        return join(entries)
    order = sorted(lanes, key=lambda lane: lane // 2 % 2)
    half, ordered = len(order) // 2, [entries[lane] for lane in order]
    return pick([_blended(ordered[:half], 0, half), _blended(ordered[half:], 0, half)], map(order.index, lanes))


def _blended(entries: list[Expr], first: int, lanes: int) -> Expr:
    """A vector that has the entries in its lanes from the `first` on."""
    if len(entries) == 1:
        return _opaque(entries[0].broadcast(lanes))
    half = len(entries) // 2
    both = [_blended(entries[:half], first, lanes), _blended(entries[half:], first + half, lanes)]
    return _opaque(pick(both, (lane + lanes * (lane >= first + half) for lane in range(lanes))))


def _opaque(value: Expr) -> Expr:
    """The value, in a register of x86's. LLVM would otherwise fold these steps back into slower ones."""
    return _identity(value.dtype)(value)


@lru_cache(maxsize=16)
def _identity(dtype: DType) -> Intrinsic:
    type, register = llvm_type(dtype), "v" if dtype.lanes > 1 else "r"
    llvm = f'{{out}} = call {type} asm "", "={register},0"({type} {{0}}) memory(none) nounwind'
    return Intrinsic("opaque", (dtype,), dtype, llvm, lambda value: value)


def _tree(shuffle: Shuffle, table: bytes, index: Expr) -> Expr:
    """A look-up as a tree of shuffles: each bit of the index that they ignore selects between halves of the table."""
    entries = len(table) // shuffle.element.nbytes
    if entries <= shuffle.entries:
        return _with_table(shuffle, table, index.dtype)(index)
    at_top = index << index.dtype.bits - (entries - 1).bit_length()
    low, high = (_tree(shuffle, half, index) for half in (table[: len(table) // 2], table[len(table) // 2 :]))
    return select(at_top.bitcast(DType(Kind.INT, index.dtype.bits)) < 0, high, low)


@lru_cache(maxsize=256)
def _with_table(shuffle: Shuffle, table: bytes, index: DType) -> Intrinsic:
    entries = np.resize(np.frombuffer(table, shuffle.element.numpy), max(index.lanes, shuffle.entries))
    llvm = shuffle.llvm.replace("{table}", constant_vector(entries, shuffle.element))
    result = shuffle.element.vector(index.lanes)
    return Intrinsic(
        shuffle.name, (index,), result, llvm, lambda at: lookup(entries[: shuffle.entries], at & shuffle.entries - 1)
    )
