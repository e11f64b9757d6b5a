"""Reads a kernel's statements. What is constant is run now, as Python, and the rest becomes IR."""

import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from types import FunctionType
from typing import Any, Final

from bitlathe.errors import BitlatheError, KernelError
from bitlathe.frontends.kernels.builtins import BUILTINS, condition_of
from bitlathe.frontends.kernels.loops import counting, opened
from bitlathe.frontends.kernels.mentions import captured_by
from bitlathe.frontends.kernels.names import Names, Outgrown, Room, held, holdable
from bitlathe.frontends.kernels.ranges import Loop
from bitlathe.frontends.kernels.syntax import RESULT, assigned, code_of, syntax_of
from bitlathe.frontends.kernels.tile import Tile
from bitlathe.frontends.kernels.values import Values, assign, fresh
from bitlathe.frontends.kernels.writer import writer
from bitlathe.ir.expr import Expr
from bitlathe.ir.stmt import If, LoopKind, Source, While
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import allocated, loads, written

_MOST_REPEATS: Final = 4096  # Of a loop over Python's own values.
_UPDATES: Final[dict[type[ast.operator], Callable[[Any, Any], Any]]] = {
    getattr(ast, node): getattr(operator, f"i{name}")
    for node, name in {
        "Add": "add",
        "Sub": "sub",
        "Mult": "mul",
        "MatMult": "matmul",
        "Div": "truediv",
        "FloorDiv": "floordiv",
        "Mod": "mod",
        "Pow": "pow",
        "LShift": "lshift",
        "RShift": "rshift",
        "BitOr": "or",
        "BitXor": "xor",
        "BitAnd": "and",
    }.items()
}


def read(function: FunctionType, arguments: Mapping[str, Any]) -> Any:
    """Add the statements of one call to the current writer, and return what it returns."""
    w, reader = writer(), _Reader(function, arguments)
    caller = w.source
    reader.block(reader.syntax.body)
    w.source = caller
    if RESULT in reader.names.lost and RESULT not in reader.names.bound:
        raise KernelError(f"{function.__name__} must return one number or block of one shape on every path.", caller)
    return reader.names.bound.get(RESULT)


class _Reader:
    def __init__(self, function: FunctionType, arguments: Mapping[str, Any]) -> None:
        self.w, self.syntax = writer(), syntax_of(function.__code__)
        used = {name for stmt in self.syntax.body for name in _names_in(stmt)}
        self.function, self.nonlocal_names = function, used - assigned(self.syntax.body).keys() - arguments.keys()
        self.names = Names()
        self.look_up_nonlocals()
        self.names.bound |= {name: held(value, name) for name, value in arguments.items()} | {"__builtins__": BUILTINS}

    def look_up_nonlocals(self) -> None:
        """Bind the globals and captured variables afresh, since a plain function may have assigned to them."""
        for scope in (self.function.__globals__, captured_by(self.function)):
            self.names.bound |= {name: scope[name] for name in self.nonlocal_names if name in scope}

    def block(self, block: list[ast.stmt]) -> None:
        outer = self.w.source
        for stmt in block:
            source = self.w.source = Source(self.syntax.file, stmt.lineno)
            try:
                self.statement(stmt)
            except KernelError as error:
                raise error if error.source else KernelError(error.reason, source) from error.__cause__
            except Exception as error:
                raise KernelError(self.explained(error), source) from error
            if self.w.watches:
                self.w.watches[-1].note(source)
        self.w.source = outer

    def explained(self, error: Exception) -> str:
        if isinstance(error, NameError) and error.name in self.names.lost:
            return (
                f"{error.name} has no one value here, since a loop or a branch of the kernel sets it. "
                "Before that statement, give it a number or a block of the shape that it will have. "
                "A slice is only a view, so multiply it by 1."
            )
        if isinstance(error, RecursionError):
            return "calls or expressions nest too deeply here. Loop over a range, and keep the result in a variable."
        return str(error) if isinstance(error, BitlatheError) else f"{type(error).__name__}: {error}"

    def statement(self, stmt: ast.stmt) -> None:
        match stmt:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.w.naming = target.id if isinstance(target, ast.Name) else None
                result, self.w.naming = self.value(value), None
                self.assign(target, result)
            case ast.Assign(targets, value):
                result = held(self.value(value), "value")
                for target in targets:
                    self.assign(target, result)
            case ast.AugAssign(target, op, value):
                self.update(target, _UPDATES[type(op)], value)
            case ast.Expr(value):
                self.value(value)
            case ast.Assert(test, message):
                holds = self.value(test)
                if isinstance(holds, Tile) and not self.w.scope.proves(condition_of(holds)):
                    raise KernelError(
                        "`assert` in a kernel takes only what is known as it compiles. Check this before the call."
                    )
                if not (isinstance(holds, Tile) or holds):
                    raise KernelError(str(self.value(message)) if message else "this assertion does not hold.")
            case ast.If(test, then, otherwise):
                if isinstance(condition := self.value(test), Tile):
                    known = self.w.scalar(condition_of(condition))
                    self.with_variables(stmt, lambda: self.branch(known, stmt))
                else:
                    self.block(then if condition else otherwise)
            case ast.For(_, values):
                self.loop(stmt, self.value(values))
            case ast.While():
                with self.w.reads.repeating():
                    self.with_variables(stmt, lambda: self.repeat(stmt))

    def value(self, node: ast.expr, may_store: bool = True) -> Any:
        """Evaluate an expression. Its loads happen only when it is used, so no inner part of it may store to memory."""
        known = len(self.w.allocations)
        self.look_up_nonlocals()
        self.names.refresh()
        with self.w.within(self.w.scope) as needed:
            result = eval(compile(ast.Expression(node), self.syntax.file, "eval"), self.names.bound)
        stores = set(written(*needed)).difference(self.w.allocations[known:], allocated(*needed))
        if stores and not (may_store and isinstance(node, ast.Call)):
            raise KernelError("a call that stores to memory is only part of this statement. Give it a line of its own.")
        for stmt in needed:
            self.w.add(stmt)
        return result

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names.bind(name, value)
            case ast.Subscript(container, key):
                self.value(container)[self.value(key)] = value
            case ast.Tuple(parts) | ast.List(parts) if not any(isinstance(part, ast.Starred) for part in parts):
                items = held([*value], "item")
                if len(items) != len(parts):
                    raise KernelError(f"there are {len(items)} values for {len(parts)} names. Give one name to each.")
                for part, item in zip(parts, items, strict=True):
                    self.assign(part, item)
            case _:
                raise KernelError(f"a kernel cannot assign to {ast.unparse(target)}. Use a name or a subscript.")

    def update(self, target: ast.expr, apply: Callable[[Any, Any], Any], operand: ast.expr) -> None:
        if isinstance(target, ast.Subscript):
            container, key = self.value(target.value), self.value(target.slice)
            container[key] = apply(container[key], self.value(operand, may_store=False))
        elif isinstance(target, ast.Name):
            current = self.value(ast.copy_location(ast.Name(target.id, ast.Load()), target))
            self.assign(target, apply(current, self.value(operand, may_store=False)))
        else:
            self.assign(target, None)

    def loop(self, stmt: ast.For, values: Any) -> None:
        if isinstance(values, Tile):
            raise KernelError("a kernel cannot loop over a tile. Loop over a range, and index it.")
        if isinstance(values, range):
            values = counting(LoopKind.SERIAL, values.start, values.stop, values.step)
        if not isinstance(values, Loop):
            return self.iterate(stmt, held(values, "item"))

        def run() -> None:
            with closing(opened(values, stmt.target.id if isinstance(stmt.target, ast.Name) else "i")) as items:
                self.iterate(stmt, items, is_kernels_own=True)

        return self.with_variables(stmt, run)

    def iterate(self, stmt: ast.For, values: Iterable[Any], is_kernels_own: bool = False) -> None:
        for count, value in enumerate(values):
            if count == _MOST_REPEATS:
                raise KernelError(f"this would be written out more than {_MOST_REPEATS:,} times. Loop over a range.")
            self.assign(stmt.target, value)
            with self.w.reads.repeating() if is_kernels_own else nullcontext():
                self.block(stmt.body)

    def repeat(self, stmt: ast.While) -> None:
        with self.w.within(self.w.scope) as needed:
            test = self.value(stmt.test)
            self.w.watches[-1].require_unchanged()
            if not isinstance(test, Tile):
                raise KernelError("nothing that the kernel computes can end this loop. Use `for`, or test a variable.")
            condition = self.w.scalar(condition_of(test))
        if needed:  # It takes statements of its own, so they run before the loop and at the end of each trip.
            goes_on = fresh("goes_on", boolean, ())
            assign(goes_on, Values(condition_of(self.value(stmt.test))))
        with self.w.within(self.w.scope) as body:
            self.block(stmt.body)
            self.w.watches[-1].require_unchanged()
            if needed:
                assign(goes_on, Values(condition_of(self.value(stmt.test))))
        self.w.add(While(goes_on.expr if needed else condition, tuple(body)))

    def branch(self, condition: Expr, stmt: ast.If) -> None:
        names, before, arms, ends = self.names, dict(self.names.bound), [], []
        for holds, block in ((condition, stmt.body), (~condition, stmt.orelse)):
            with self.w.within(self.w.scope.given(holds)) as arm:
                self.block(block)
            self.w.watches[-1].require_unchanged()
            arms.append(tuple(arm))
            ends.append(dict(names.bound))
            names.bound.clear()
            names.bound |= before
        for name in assigned([stmt]).keys() - names.variables.keys():  # One that both arms set lives on.
            items = [holdable(end.get(name)) for end in ends]
            known = [item for item in items if item is not None]
            if name not in before and len(known) == len(arms) and (room := Room.for_all(*known)):
                raise Outgrown(name, room)
        self.w.add(If(condition, arms[0], arms[1]))

    def with_variables(self, stmt: ast.stmt, run: Callable[[], None]) -> None:
        """Read a run-time loop or branch by calling `run`, with a variable for each name that it assigns."""
        names, w = self.names, self.w
        changed = [
            name
            for name, is_update in assigned([stmt]).items()
            if name not in names.variables and not (is_update and _is_memory(names.bound.get(name)))
        ]
        counters = {name for node in ast.walk(stmt) if isinstance(node, ast.For) for name in _names_in(node.target)}
        rooms = {name: Room.for_all(item) for name in changed if (item := holdable(names.bound.get(name))) is not None}
        rooms |= dict.fromkeys(counters)
        bound, variables, source = dict(names.bound), dict(names.variables), w.source
        stored = dict(w.reads.stored)
        while True:
            try:
                roots = {"this statement": FunctionType(code_of(stmt), names.bound)}
                with w.within(w.scope) as added, w.watching(roots) as watch:
                    for name in changed:
                        if room := rooms.get(name):
                            names.declare(name, room)
                        elif not isinstance(stmt, ast.If):
                            names.forget(name)
                    run()
                names.refresh()
                break
            except Outgrown as outgrown:
                if outgrown.name not in changed:
                    raise
                watch.require_unchanged()  # The statement is about to be read again.
                if outgrown.name in rooms and rooms[outgrown.name] is None:
                    raise KernelError(f"{outgrown.name} cannot be one variable here. Use another name.") from None
                rooms[outgrown.name], w.source, w.reads.stored = outgrown.room, source, dict(stored)
                names.bound.clear()
                names.bound |= bound
            finally:
                declared, names.variables = names.variables, dict(variables)
        for name in changed:
            if name in declared:
                w.settled.update(load.buffer for load in loads(declared[name].expr))
            else:
                names.forget(name)
        for each in added:
            w.add(each)


def _is_memory(value: Any) -> bool:
    return isinstance(value, Tile) and holdable(value) is None


def _names_in(tree: ast.AST) -> Iterator[str]:
    return (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
