"""Replacing a target's instructions by their meanings, so that its schedules and layouts run on another CPU."""

import hashlib
from dataclasses import replace
from functools import lru_cache
from typing import Final

from bitlathe.codegen.emit_values import ValueEmitter
from bitlathe.codegen.expand_casts import expand_casts
from bitlathe.codegen.llvm_text import FunctionText
from bitlathe.ir.expr import Call, Expr, Intrinsic
from bitlathe.ir.types import llvm_type
from bitlathe.ir.walk import Tree, applied, rewrite, walk
from bitlathe.targets.cpu import Cpu

_MOST_INLINE: Final = 1  # Operations. An unrolled body with many copies of a longer meaning takes too long to compile.


def emulate(tree: Tree, target: Cpu) -> Tree:
    def replaced(expr: Expr) -> Expr:
        if not isinstance(expr, Call) or expr.intrinsic.meaning is None:
            return expr
        parameters, meaning = expr.intrinsic.definition
        if sum(bool(node.children) for node in walk(meaning)) <= _MOST_INLINE:
            return applied(expand_casts(meaning, target), parameters, expr.operands)
        return Call(_as_function(expr.intrinsic, target), expr.operands)

    return rewrite(tree, replaced)


@lru_cache(maxsize=256)
def _as_function(intrinsic: Intrinsic, target: Cpu) -> Intrinsic:
    out, (parameters, meaning) = FunctionText(), intrinsic.definition
    values, result = ValueEmitter(out, target), llvm_type(intrinsic.result)
    values.variables = {parameter: f"%{parameter.name}" for parameter in parameters}
    out.line(f"ret {result} {values.text(emulate(expand_casts(meaning, target), target))}")

    types = [llvm_type(parameter.dtype) for parameter in parameters]
    formal = ", ".join(f"{type} %{parameter.name}" for type, parameter in zip(types, parameters, strict=True))
    name = f"@{intrinsic.name.replace('+', '.')}.{hashlib.sha256(out.text(formal).encode()).hexdigest()[:16]}"
    call = f"{{out}} = call {result} {name}({', '.join(f'{type} {{{n}}}' for n, type in enumerate(types))})"
    function = out.text(f"internal {result} {name}({formal}) #0")
    return replace(intrinsic, llvm=call, assembly=None, declarations=(*out.declarations, function))
