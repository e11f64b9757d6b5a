"""Fold a constant scale of each of a product's columns into its constant factor, and the shifts into one bias.

(sum(x * w) - mean) * gain + bias   becomes   sum(x * (w * gain)) + (bias - mean * gain)
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

from bitlathe.graph.fusion.contractions import Match
from bitlathe.graph.fusion.renaming import inverse
from bitlathe.graph.graph import readers_of, writers_of
from bitlathe.graph.passes.constants import Stages
from bitlathe.graph.passes.pack_weights import match_layer
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Binary, Expr, Load, Op, lift
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32
from bitlathe.ir.walk import applied, loads, substitute, variables, walk

_ONE: Final = lift(1, f32)
_ZERO: Final = lift(0, f32)


def fold_scales(stages: Stages) -> None:
    operations, readers, writers = stages.late.operations, readers_of(stages.late), writers_of(stages.late)
    positions = {id(operation): at for at, operation in enumerate(operations)}
    for at, operation in enumerate(operations):
        if (layer := match_layer(operation, stages)) and (output := layer.definition.output) in stages.late.temporaries:
            match readers[output]:
                case [Compute() as only] if writers[output] == [at]:
                    reader = operations[positions[id(only)]]  # Another product may have changed it.
                    assert isinstance(reader, Compute)
                    if folded := _folded(layer, reader, stages):
                        operations[at], operations[positions[id(only)]] = folded


def _folded(layer: Match, reader: Compute, stages: Stages) -> tuple[Compute, Compute] | None:
    product = layer.definition
    access, *others = (load for load in loads(reader.value, reader.place) if load.buffer is product.output)
    if others:
        return None
    point = inverse(reader, access, product)
    # A reader such as a pooling takes elements many times, but each channel by a loop of its own.
    renamed = dict(zip(reader.axes, point, strict=True) if point else zip(access.indices, product.axes, strict=True))
    renamed = {index: axis for index, axis in renamed.items() if index in reader.axes}
    channels = [axis for axis in product.axes if axis in (*layer.batch.variables, *layer.columns.variables)]

    def by_channel(expr: Expr) -> Expr | None:
        if not stages.is_constant(expr):
            return None
        own = simplify(layer.fixed(substitute(expr, renamed)))
        return own if variables(own) <= {*channels} else None

    lines = ((node, _as_line(node, access, by_channel)) for node in walk(reader.value) if isinstance(node, Expr))
    whole, (scale, shift) = next(((node, line) for node, line in lines if line), (access, (_ONE, _ZERO)))
    if not loads(scale) or access in loads(substitute(reader.value, {whole: _ZERO})):
        return None
    positions = [product.axes.index(axis) for axis in channels]
    bias = stages.hoist(
        compute("bias", [product.shape[at] for at in positions], lambda *i: applied(shift, channels, i))
    )
    stages.biases.append(bias)
    shifted = access + Load(bias, tuple(access.indices[at] for at in positions), access.mask)
    return replace(layer, w=layer.w * scale).rebuilt(), replace(
        reader, value=substitute(reader.value, {whole: shifted})
    )


def _as_line(expr: Expr, total: Load, constant: Callable[[Expr], Expr | None]) -> tuple[Expr, Expr] | None:
    """The scale and the shift that make it of `total`."""
    if expr is total:
        return _ONE, _ZERO
    if not (isinstance(expr, Binary) and expr.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV) and expr.dtype == f32):
        return None
    is_first = total in loads(expr.a)
    own, other = (expr.a, expr.b) if is_first else (expr.b, expr.a)
    if (c := constant(other)) is None or (line := _as_line(own, total, constant)) is None:
        return None
    scale, shift = line
    match expr.op:
        case Op.ADD:
            return scale, shift + c
        case Op.SUB:
            return (scale, shift - c) if is_first else (-scale, c - shift)
        case Op.MUL:
            return c if scale is _ONE else scale * c, shift * c
    return (scale / c, shift / c) if is_first else None
