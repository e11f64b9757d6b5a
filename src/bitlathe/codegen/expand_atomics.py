"""Atomic updates in LLVM's spelling. That takes no mask, so one that has a mask gets a branch."""

from functools import cache

from bitlathe.codegen.emit_memory import ADDRESS_SPACES
from bitlathe.ir.expr import Address, Call, Intrinsic, lift
from bitlathe.ir.stmt import If, Kernel, Stmt, Store
from bitlathe.ir.types import Kind, llvm_type
from bitlathe.ir.walk import atomic_element, rewrite


def expand_atomics(kernel: Kernel, on_gpu: bool) -> Kernel:
    def spelled(stmt: Stmt) -> Stmt:
        if (element := atomic_element(stmt)) is None:
            return stmt
        assert isinstance(stmt, Store) and isinstance(stmt.value, Call)
        intrinsic = _spelling(stmt.value.intrinsic, ADDRESS_SPACES[element.buffer.memory] if on_gpu else None)
        update = Store(stmt.place, intrinsic(Address(element.buffer[element.indices]), *stmt.value.operands[1:]))
        return (
            update
            if element.mask is None
            else If(element.mask, (update,), (Store(stmt.place, lift(0, element.dtype)),))
        )

    return rewrite(kernel, statement=spelled)


@cache
def _spelling(atomic: Intrinsic, space: str | None) -> Intrinsic:
    name, dtype, pointer = atomic.name.removeprefix("atomic_"), atomic.result, space or "ptr"
    type, order = llvm_type(dtype), 'syncscope("device") acq_rel' if space else "acq_rel"
    if name == "cas":
        text = (
            f"{{out}}.pair = cmpxchg {pointer} {{out}}.0, {type} {{1}}, {type} {{2}} {order} acquire\n"
            f"{{out}} = extractvalue {{{{{type}, i1}}}} {{out}}.pair, 0"
        )
    else:
        of_floats, unsigned = {"add": "fadd", "max": "fmaximum", "min": "fminimum"}, {"max": "umax", "min": "umin"}
        own = of_floats if dtype.is_float else unsigned if dtype.kind is Kind.UINT else {}
        operation = "xchg" if name == "exchange" else own.get(name, name)
        text = f"{{out}} = atomicrmw {operation} {pointer} {{out}}.0, {type} {{1}} {order}"
    return Intrinsic(atomic.name, atomic.operands, dtype, f"{{out}}.0 = inttoptr i64 {{0}} to {pointer}\n{text}", None)
