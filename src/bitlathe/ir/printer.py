"""IR as text that reads like Python."""

from collections import Counter
from collections.abc import Callable
from typing import Final

from bitlathe.ir import expr as e
from bitlathe.ir import stmt as s
from bitlathe.ir.expr import Buffer, Expr, Op
from bitlathe.ir.walk import walk

_PRECEDENCE: Final = {
    op: level
    for level, ops in enumerate(
        (("<", "<=", "==", "!="), ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"), ("*", "/", "//", "%")), start=1
    )
    for op in map(Op, ops)
}
_LOOPS: Final = {s.LoopKind.SERIAL: "range"}
_LONGEST_REPEATED: Final = 48  # A longer expression that is used twice gets a name, so the text cannot blow up.


def show(item: s.Kernel | s.Block | Expr) -> str:
    printer = Printer()
    if isinstance(item, s.Kernel):
        printer.kernel(item)
    elif isinstance(item, Expr):
        printer.line(0, "{}", item)
    else:
        printer.block(item, 0)
    return printer.text()


class Printer:
    """Collects lines, and keeps the names of distinct variables and buffers distinct."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Expr | Buffer, str] = {}
        self._taken: Counter[str] = Counter()

    def text(self) -> str:
        return "\n".join(self._lines)

    def name(self, item: e.Var | Buffer) -> str:
        if item not in self._names:
            self._names[item] = self._fresh(item.name)
        return self._names[item]

    def line(self, depth: int, template: str, *exprs: Expr) -> None:
        """Add a line, with `exprs` in the template's `{}`s."""
        uses = Counter(child for node in walk(*exprs) for child in node.children)
        texts: dict[Expr, tuple[str, bool]] = {}

        def render(expr: Expr, context: int = 0) -> str:
            if expr not in texts:
                text = self._expression(expr, render)
                is_named = uses[expr] > 1 and len(text) > _LONGEST_REPEATED and not isinstance(expr, e.Var)
                if is_named:
                    name = self._fresh("common")
                    self._lines.append(f"{'    ' * depth}{name} := {text}")
                    text = name
                texts[expr] = text, is_named
            text, is_named = texts[expr]
            binds = _PRECEDENCE.get(expr.op, context) if isinstance(expr, e.Binary) and not is_named else context
            return f"({text})" if binds < context else text

        rendered = [render(expr) for expr in exprs]
        self._lines.append("    " * depth + template.format(*rendered))

    def declare(self, depth: int, buffer: Buffer) -> None:
        strides = buffer.strides or ()
        template = f"{self.name(buffer)}: {buffer.format or buffer.dtype}"
        template += f"[{_slots(buffer.shape)}]" if buffer.shape else ""
        template += f" strides({_slots(strides)})" if strides else ""
        template += "" if buffer.memory is e.Memory.GLOBAL else f" in {buffer.memory.value}"
        self.line(depth, template, *buffer.shape, *strides)

    def kernel(self, kernel: s.Kernel) -> None:
        self.line(0, f"kernel {kernel.name}({', '.join(map(self.name, kernel.parameters))}):")
        for parameter in kernel.parameters:
            if isinstance(parameter, Buffer):
                self.declare(1, parameter)
        self.block(kernel.body, 1)

    def block(self, block: s.Block, depth: int) -> None:
        for stmt in block:
            match stmt:
                case s.Let(var, value):
                    self.line(depth, "{} = {}", var, value)
                case s.Allocate(buffer):
                    self.declare(depth, buffer)
                case s.Store(place, value, combine) if combine is None or combine in _PRECEDENCE:
                    self.line(depth, f"{{}} {combine.value if combine else ''}= {{}}", place, value)
                case s.Store(place, value, Op() as combine):
                    self.line(depth, "{} = {}", place, e.Binary(combine, place, value))
                case s.Print(_, values):
                    self.line(depth, f"print({_slots(values)})", *values)
                case s.Prefetch(place, level):
                    self.line(depth, f"prefetch({{}}, level={level})", place)
                case s.For(var, extent, kind, body):
                    self.line(depth, f"for {{}} in {_LOOPS.get(kind, kind.value)}({{}}):", var, extent)
                    self.block(body, depth + 1)
                case s.While(condition, body):
                    self.line(depth, "while {}:", condition)
                    self.block(body, depth + 1)
                case s.If(condition, then, otherwise):
                    self.line(depth, "if {}:", condition)
                    self.block(then, depth + 1)
                    if otherwise:
                        self.line(depth, "else:")
                        self.block(otherwise, depth + 1)

    def _fresh(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name}'{self._taken[name]}"

    def _expression(self, expr: Expr, render: Callable[[Expr, int], str]) -> str:
        def call(function: str, *operands: Expr) -> str:
            return f"{function}({', '.join(render(operand, 0) for operand in operands)})"

        match expr:
            case e.Const(value):
                return f"{value:.9g}" if isinstance(value, float) and not value.is_integer() else str(value)
            case e.Var():
                return self.name(expr)
            case e.Iota(count):
                return f"iota({count})"
            case e.Binary(Op.ADD, a, e.Const(int(b))) if b < 0:
                return f"{render(a, _PRECEDENCE[Op.ADD])} - {-b}"
            case e.Binary(op, a, b) if op in _PRECEDENCE:
                return f"{render(a, _PRECEDENCE[op] + op.compares)} {op.value} {render(b, _PRECEDENCE[op] + 1)}"
            case e.Binary(op, a, b):
                return call(op.value, a, b)
            case e.Math(function, operands):
                return call(function.value, *operands)
            case e.Select(condition, if_true, if_false):
                return call("select", condition, if_true, if_false)
            case e.Cast(source, to):
                return call(str(to), source)
            case e.Bitcast(source, to):
                return call(f"bits_as_{to}", source)
            case e.Broadcast(source, count):
                return f"broadcast({render(source, 0)}, {count})"
            case e.Pick(sources) if expr.only_joins:
                return call("join", *sources)
            case e.Pick(sources, positions):
                return f"{call('lanes', *sources)}{list(positions)}"
            case e.Fold(op, source):
                return call(f"fold_{op.name.lower()}", source)
            case e.Load(buffer, (), None):
                return self.name(buffer)
            case e.Load(buffer, indices, mask):
                where = "" if mask is None else f" where {render(mask, 0)}"
                return f"{self.name(buffer)}[{', '.join(render(index, 0) for index in indices)}{where}]"
            case e.Lookup(index=index):
                return f"lookup({render(index, 0)}, of {len(expr.entries)} {expr.type})"
            case e.Address(element):
                return call("address", element)
            case e.Call(intrinsic, operands):
                return call(intrinsic.name, *operands)
            case e.Reduce(op, axis, extent, body):
                return f"reduce_{op.name.lower()}({render(body, 0)} for {self.name(axis)} < {render(extent, 0)})"
        raise AssertionError(f"cannot print {type(expr).__name__}")


def _slots(exprs: tuple[Expr, ...]) -> str:
    return ", ".join("{}" for _ in exprs)
