"""Find the convolutions of 3 x 3, and the gradients of their weights, that Winograd's method makes faster."""

from dataclasses import replace
from typing import Final, NamedTuple

from bitlathe.analysis.access_patterns import nominal
from bitlathe.graph.graph import Graph, whole_results
from bitlathe.graph.ops import winograd
from bitlathe.graph.ops.arrays import permute
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Binary, Buffer, Const, Expr, Load, Op, Reduce, lift
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import bf16, f32
from bitlathe.ir.walk import substitute
from bitlathe.targets.cpu import Cpu

LEAST_PIXELS: Final = 256  # Of one image. Fewer would not repay transforming the weights.
_CHANNELS: Final = range(32, 257)  # With fewer the transforms cost too much, and with more a block leaves the cache.
_CHANNELS_LAST: Final = 0, 2, 3, 1


class _Found(NamedTuple):
    x: Buffer  # It is padded already.
    other: Buffer  # The weight, or for its gradient the result's.
    is_gradient: bool
    margin: int  # Of the result's gradient, which may lie inside a padded copy.


def use_winograd(graph: Graph, cpu: Cpu) -> Graph:
    """The choice does not depend on the batch, so neither do an image's bits. An instruction for bf16 saves more."""
    has_bf16 = any(each.weights.element == bf16 for each in cpu.family.instructions)
    if has_bf16 and any(buffer.dtype == bf16 for operation in graph.operations for buffer in operation.reads):
        return graph
    if not (matches := {id(each): found for each in graph.computes if (found := _match(each))}):
        return graph
    images = {image for found in matches.values() for image in found[: 1 + found.is_gradient]} & whole_results(
        graph
    ).keys()
    g, copies = Graph([], set(graph.temporaries)), dict[object, Buffer]()

    def with_channels_last(image: Buffer) -> Buffer:
        return copies.get(image) or permute(g, image, _CHANNELS_LAST)

    for operation in graph.operations:
        if isinstance(operation, Compute) and (found := matches.get(id(operation))):
            x = with_channels_last(found.x)
            if found.is_gradient:
                _, f, c, r, s = operation.axes
                operation = replace(
                    operation,
                    value=winograd.filter_gradient(g, x, with_channels_last(found.other), found.margin)[r, s, c, f],
                )
            else:
                operation = _as_view(operation, winograd.convolution(g, x, found.other))
        elif isinstance(operation, Compute) and operation.output in images and not operation.reduces:
            copies[operation.output] = g.create(_transposed(operation))
            operation = _as_view(operation, copies[operation.output])  # So any other readers take the same copy.
        g.operations.append(operation)
    return g


def _match(definition: Compute) -> _Found | None:
    """Match the loops that `graph/ops/convolution.py` writes, with no groups, strides or dilation."""
    term, loops = definition.value, dict[Expr, Expr](definition.domain.items())
    while isinstance(term, Reduce) and term.op is Op.ADD:
        loops[term.axis], term = term.extent, term.body
    match term, len(definition.axes), [*loops]:
        case Binary(Op.MUL, Load() as x, Load() as other), 4, [item, f, row, column, c, r, s]:
            is_gradient, own = False, (f, c, r, s)
        case Binary(Op.MUL, Load() as x, Load() as other), 5, [group, f, c, r, s, *items, row, column] if (
            len(items) < 2
        ):
            item = items[0] if items else group  # A sum over one image has no loop.
            is_gradient, own = True, (item, f, row, column)
            if loops[group] is not lift(1):
                return None
        case _:
            return None
    ones = {var: lift(0) for var, extent in loops.items() if extent is lift(1)}
    margin = int(is_gradient and simplify(other.indices[-1]) is simplify(column + 1))
    found, margins = (x.indices, other.indices, x.buffer.shape, other.buffer.shape), (0, 0, margin, margin)
    wanted = (
        (item, c, row + r, column + s),
        tuple(var + by for var, by in zip(own, margins, strict=True)),
        (loops[item], loops[c], loops[row] + 2, loops[column] + 2),
        tuple(loops[var] + 2 * by for var, by in zip(own, margins, strict=True)),
    )
    is_plain = simplify(substitute(found, ones)) == simplify(substitute(wanted, ones)) and x.mask is other.mask is None
    is_wide = all(isinstance(extent := loops[var], Const) and extent.value in _CHANNELS for var in (c, f))
    is_large = is_wide and nominal(loops[row] * loops[column]) >= LEAST_PIXELS
    return (
        _Found(x.buffer, other.buffer, is_gradient, margin)
        if is_plain and is_large and x.dtype == f32 and loops[r] is loops[s] is lift(3)
        else None
    )


def _transposed(definition: Compute) -> Compute:
    shape = [definition.shape[axis] for axis in _CHANNELS_LAST]
    return compute(definition.name, shape, lambda item, row, column, c: definition.at(item, c, row, column)[1])


def _as_view(definition: Compute, channels_last: Buffer) -> Compute:
    return replace(definition, value=channels_last[tuple(definition.axes[axis] for axis in _CHANNELS_LAST)])
