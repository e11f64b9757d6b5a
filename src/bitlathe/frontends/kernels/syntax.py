"""A function's syntax tree, checked, and rewritten so that its expressions can run on a kernel's values.

Python cannot overload `and`, `or`, `not`, `a if c else b` or a chain of comparisons, so those become calls.
"""

import ast
import inspect
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Final

from bitlathe.errors import KernelError
from bitlathe.ir.stmt import Source

RESULT: Final = "result of the call"  # No program can have such a name.
CHOOSE, BOTH, EITHER, NOT = (f"bitlathe {name}" for name in ("choose", "and", "or", "not"))
_COMPARED: Final = ("left operand", "right operand")

_STATEMENTS: Final = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Pass, ast.Assert),
    *(ast.For, ast.While, ast.If, ast.Return, ast.Continue),
)
_REMEDIES: Final[dict[type[ast.AST], tuple[str, str]]] = {
    ast.Break: ("`break`", "Use `while`, with the condition in its test."),
    ast.Return: ("`return` inside a loop", "Use `while`, and return after it."),
    ast.FunctionDef: ("a nested `def`", "Define it outside, or use a lambda."),
    ast.NamedExpr: ("`:=`", "Assign in a statement of its own."),
    ast.Raise: ("`raise`", "Use `assert` on shapes and constants."),
    **dict.fromkeys((ast.Import, ast.ImportFrom), ("`import`", "Import outside it.")),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), ("`yield`", "Store to an array.")),
}


@dataclass(frozen=True, slots=True)
class Syntax:
    file: str
    body: list[ast.stmt]  # With no `return` and no `continue`.


@lru_cache(maxsize=256)
def syntax_of(code: CodeType) -> Syntax:
    try:
        lines, first = inspect.getsourcelines(code)
    except (OSError, TypeError):
        raise KernelError(f"the source of {code.co_name} cannot be read. Put it in a file or a notebook.") from None
    # Unlike removing its indentation, this leaves strings and comments that start further left as they are.
    is_indented = lines[0][0].isspace()
    try:
        tree = ast.increment_lineno(ast.parse("if 1:\n" * is_indented + "".join(lines)), first - 1 - is_indented)
        function = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    except (SyntaxError, StopIteration):
        function = None
    if not isinstance(function, ast.FunctionDef) or function.name != code.co_name:
        raise KernelError("a kernel is a plain function. Write it with `def`.", Source(code.co_filename, first))
    body = _structured([_Calls().visit(stmt) for stmt in function.body], ast.Return)
    for node in (node for stmt in body for node in ast.walk(stmt)):
        if isinstance(node, ast.For | ast.While):
            node.body = _structured(node.body, ast.Continue)
    nodes = (node for stmt in body for node in ast.walk(stmt) if isinstance(node, ast.stmt | ast.expr))
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if problem := _unsupported(node):
            raise KernelError(problem, Source(code.co_filename, node.lineno))
    return Syntax(code.co_filename, [ast.fix_missing_locations(stmt) for stmt in body])


@lru_cache(maxsize=1024)
def code_of(stmt: ast.stmt) -> CodeType:
    """A statement as bytecode, in which each of the kernel's names is a global."""
    return compile(ast.Module([stmt], []), "<statement>", "exec")


def assigned(block: list[ast.stmt]) -> dict[str, bool]:
    """Each name that a block binds, and whether the block only ever updates that name in place, as `+=` does."""
    found: dict[str, bool] = {}
    for stmt in (node for each in block for node in ast.walk(each) if isinstance(node, ast.stmt)):
        targets = stmt.targets if isinstance(stmt, ast.Assign) else [getattr(stmt, "target", stmt)]
        for node in (node for target in targets if target is not stmt for node in ast.walk(target)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                found[node.id] = found.get(node.id, True) and isinstance(stmt, ast.AugAssign)
    return found


def _unsupported(node: ast.AST) -> str | None:
    if isinstance(node, ast.For | ast.While) and node.orelse:
        what, remedy = "`else` after a loop", "Put those statements after it."
    elif type(node) in _REMEDIES:
        what, remedy = _REMEDIES[type(node)]
    elif isinstance(node, ast.Await) or (isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS)):
        what, remedy = f"`{ast.unparse(node).split()[0].rstrip(':')}`", "Use assignments, `if`, `for` and `while`."
    else:
        return None
    return f"{what} is not supported in a kernel. {remedy}"


def _structured(block: list[ast.stmt], exit: type[ast.stmt]) -> list[ast.stmt]:
    """A block without its `return` or `continue`. What follows a branch that may leave moves into its other arms."""

    def leaves(stmt: ast.stmt) -> bool:
        return isinstance(stmt, exit) or (isinstance(stmt, ast.If) and any(map(leaves, stmt.body + stmt.orelse)))

    for position, stmt in enumerate(block):
        if isinstance(stmt, ast.If) and leaves(stmt):
            arms = (_structured(arm + block[position + 1 :], exit) for arm in (stmt.body, stmt.orelse))
            return [*block[:position], ast.copy_location(ast.If(stmt.test, *arms), stmt)]
        if isinstance(stmt, exit):
            value = getattr(stmt, "value", None)
            result = [ast.copy_location(ast.Assign([ast.Name(RESULT, ast.Store())], value), stmt)] if value else []
            return block[:position] + result or [ast.copy_location(ast.Pass(), stmt)]
    return block


class _Calls(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        return self._chained(BOTH if isinstance(node.op, ast.And) else EITHER, node.values, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(NOT, node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _call(CHOOSE, node, node.test, _delayed(node.body), _delayed(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        return self._compared(node.left, [*zip(node.ops, node.comparators, strict=True)], node)

    def _compared(self, left: ast.expr, links: list[tuple[ast.cmpop, ast.expr]], at: ast.expr) -> ast.expr:
        """`a < b < c` is `(lambda x, y: x < y and y < c)(a, b)`, which evaluates `b` once."""
        (op, right), *rest = links
        if not rest:
            return ast.copy_location(ast.Compare(left, [op], [right]), at)
        x, y = (ast.Name(name, ast.Load()) for name in _COMPARED)
        both = self._chained(BOTH, [self._compared(x, [(op, y)], at), self._compared(y, rest, at)], at)
        return ast.copy_location(ast.Call(_delayed(both, *_COMPARED), [left, right], []), at)

    def _chained(self, function: str, operands: list[ast.expr], at: ast.expr) -> ast.expr:
        first, *rest = operands
        return _call(function, at, first, _delayed(self._chained(function, rest, at))) if rest else first


def _call(function: str, at: ast.expr, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(function, ast.Load()), [*arguments], []), at)


def _delayed(body: ast.expr, *parameters: str) -> ast.expr:
    arguments = ast.arguments([], [*map(ast.arg, parameters)], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(arguments, body), body)
