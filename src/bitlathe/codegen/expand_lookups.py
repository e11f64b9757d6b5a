"""Look-ups in short tables as the target's shuffles. What is left, the emitter gathers from memory."""

from functools import lru_cache

import numpy as np

from bitlathe.codegen.llvm_text import constant_vector
from bitlathe.ir.expr import Expr, Intrinsic, Lookup, lookup, select
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import DType, Kind
from bitlathe.ir.walk import rewrite
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Shuffle


def expand_lookups(kernel: Kernel, target: Cpu) -> Kernel:
    def expand(expr: Expr) -> Expr:
        if isinstance(expr, Lookup) and expr.dtype.nbytes == target.family.vector_bytes:
            shuffle = target.shuffle(expr.type, len(expr.entries))
            return _tree(shuffle, expr.table, expr.index) if shuffle else expr
        return expr

    return rewrite(kernel, expand)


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
