"""Make reductions operations of their own, so that none is repeated and every product reaches its template."""

from dataclasses import dataclass, field, replace

from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.graph import Graph
from bitlathe.ir.affine import is_size
from bitlathe.ir.compute import Compute, compute, reductions_in
from bitlathe.ir.expr import Buffer, Expr, Reduce, Var, lift
from bitlathe.ir.fingerprint import Fingerprint, fingerprint
from bitlathe.ir.operation import Operation
from bitlathe.ir.stmt import Parameter
from bitlathe.ir.walk import applied, loads, substitute, variables


def hoist_reductions(graph: Graph) -> Graph:
    """Compute beforehand each reduction that a loop around it would repeat, and each product, which has a template."""
    hoister = _Hoister(Graph([], set(graph.temporaries)))
    for operation in graph.operations:
        if isinstance(operation, Compute):
            value = hoister.hoisted(operation.value, operation.domain)
            operation = operation if value is operation.value else replace(operation, value=value)
        hoister.add(operation)
    return hoister.graph


@dataclass(frozen=True, slots=True)
class _Hoister:
    graph: Graph
    known: dict[Fingerprint, Buffer] = field(default_factory=dict)  # One that is written twice is computed once.
    sources: set[Parameter] = field(default_factory=set)  # What those read. A write to one makes them stale.

    def add(self, operation: Operation) -> None:
        self.graph.operations.append(operation)
        if not self.sources.isdisjoint(operation.writes):
            self.known.clear()
            self.sources.clear()

    def hoisted(self, expr: Expr, loops: dict[Var, Expr]) -> Expr:
        settled = set[Expr]()
        while waiting := [each for each in reductions_in(expr) if each not in settled]:
            old = waiting[0]
            new = Reduce(old.op, old.axis, old.extent, self.hoisted(old.body, loops | {old.axis: old.extent}))
            settled.add(result := self.placed(new, loops, is_whole=old is expr))
            expr = expr if result is old else substitute(expr, {old: result})
        return expr

    def placed(self, reduction: Reduce, loops: dict[Var, Expr], is_whole: bool) -> Expr:
        used = variables(reduction)
        own = {var: extent for var, extent in loops.items() if var in used}
        is_repeated = any(var not in own and extent is not lift(1) for var, extent in loops.items())
        may_be_product = not is_whole and len(loads(reduction)) > 1
        if not (is_repeated or may_be_product) or not all(map(is_size, own.values())):
            return reduction
        definition = over(reduction.op.name.lower(), own, reduction)
        if not (is_repeated or match_contraction(definition, self.graph)):
            return reduction
        key = fingerprint((definition.axes, definition.shape, definition.value))
        if key not in self.known:
            self.known[key] = self.graph.create(definition)
            self.sources.update(key.parameters)
        return self.known[key][tuple(own)]


def over(name: str, loops: dict[Var, Expr], value: Expr) -> Compute:
    """An array of `value` at each point of some of its loops."""
    names = [var.name for var in loops]
    return compute(name, [*loops.values()], lambda *point: applied(value, [*loops], point), names)
