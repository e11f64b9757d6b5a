"""Store bytes in 16 bits where that is how the instruction takes them, so that no task has to widen them."""

from dataclasses import replace

from bitlathe.backends.cpu.gemm.dots import WideBytes, takes_integers
from bitlathe.backends.cpu.recipes import packing_for
from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.graph import Graph, pinned_in, whole_results
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Const, Expr, Load, Select, select
from bitlathe.ir.operation import Operation
from bitlathe.ir.types import DType, i8
from bitlathe.ir.walk import loads
from bitlathe.targets.cpu import Cpu


def widen_bytes(graph: Graph, cpu: Cpu) -> Graph:
    """Readers narrow them again, which keeps their range known, and which a product then leaves out."""
    if not (free := {each for each in whole_results(graph).keys() - pinned_in(graph) if each.dtype == i8}):
        return graph
    wide = dict[Buffer, Buffer]()
    for found in filter(None, (match_contraction(operation, graph) for operation in graph.operations)):
        if found.weight and found.weight.format:
            packing = packing_for((found.weight.extents[0], found.weight.extents[1]), found.weight.format, cpu)
            if takes_integers(packing) and (element := packing.recipe.instruction.activations.element).bits > 8:
                wide |= {
                    x.buffer: WideBytes(x.buffer.name, element, x.buffer.shape)
                    for x in loads(found.x)
                    if x.buffer in free
                }

    def moved(load: Load) -> Load:
        return Load(wide.get(load.buffer, load.buffer), load.indices, load.mask)

    def rewritten(operation: Operation) -> Operation:
        operation = operation.with_loads(lambda load: moved(load).cast(load.dtype))
        if isinstance(operation, Compute) and operation.output in wide:
            return replace(
                operation, place=moved(operation.place), value=_widened(operation.value, wide[operation.output].dtype)
            )
        return operation

    return Graph([*map(rewritten, graph.operations)], {wide.get(buffer, buffer) for buffer in graph.temporaries})


def _widened(value: Expr, dtype: DType) -> Expr:
    """Cast inside any `select`, so that padding can still be recognised."""
    match value:
        case Select(condition, inside, Const(fill)):
            return select(condition, _widened(inside, dtype), int(fill))
    return value.cast(dtype)
