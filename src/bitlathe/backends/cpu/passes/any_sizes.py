"""Make arguments of a kernel's extents and strides, so that one kernel serves many shapes.

That suits work which is done once, as packing a model's weights is: compiling it takes longer than running it.
"""

from dataclasses import replace

from bitlathe.graph.groups import Group, Grouped
from bitlathe.ir.affine import Sum
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Const, Expr, Load, Size, lift, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Parameter
from bitlathe.ir.walk import loads, substitute
from bitlathe.targets.cpu import Cpu


def for_any_sizes(grouped: Grouped, cpu: Cpu) -> Grouped:
    arguments = dict(grouped.arguments)

    def loosened(group: Group) -> Group:
        if isinstance(group, Compute) and _is_affine(group):
            return _loosened(group, cpu.lanes, arguments)
        return group

    return replace(grouped, groups=[*map(loosened, grouped.groups)], arguments=arguments)


def _is_affine(definition: Compute) -> bool:
    accesses = loads(definition.place, definition.value)
    return (
        not definition.reduces
        and all(isinstance(extent, Const) for extent in definition.shape)
        and all(a.mask is None and _offset(a).terms.keys() <= {*definition.axes} for a in accesses)
        and all(access.buffer is not definition.output for access in loads(definition.value))
    )


def _loosened(definition: Compute, lanes: int, arguments: dict[Parameter, Buffer | Expr]) -> Compute:
    """Small numbers stay as they are: those that count taps, or the lanes of a vector."""

    def size(number: int, least: int) -> Expr:
        if number < least:
            return lift(number)
        arguments[symbol := Size("size")] = lift(number)
        return symbol

    last = len(definition.axes) - 1
    shape = tuple(size(static(extent), lanes + (at == last)) for at, extent in enumerate(definition.shape))
    axes = {axis: loop_variable(axis.name, extent) for axis, extent in zip(definition.axes, shape, strict=True)}

    def flat(access: Load) -> Load:
        offset, buffer = _offset(access), access.buffer
        steps = (own * size(offset.terms[axis], lanes + 2) for axis, own in axes.items() if axis in offset.terms)
        length = simplify(buffer.offset(tuple(extent - 1 for extent in buffer.shape)) + 1)
        twin = Buffer(buffer.name, buffer.dtype, (size(static(length), 0),), strides=(lift(1),))
        arguments[twin] = buffer
        return twin[sum(steps, start=lift(offset.constant))]

    accesses = {substitute(access, axes): flat(access) for access in loads(definition.value)}
    value = substitute(substitute(definition.value, axes), accesses)
    return Compute((*axes.values(),), shape, flat(definition.place), value)


def _offset(access: Load) -> Sum:
    return Sum.of(simplify(access.buffer.offset(access.indices)))
