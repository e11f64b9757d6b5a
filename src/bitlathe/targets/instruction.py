"""An instruction as data: its operands' layouts, its cost, its spelling and its meaning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from bitlathe.ir.expr import Expr, Intrinsic, fma, join, maximum, minimum, pick
from bitlathe.ir.layout import Axis, Layout, replicate, spatial
from bitlathe.ir.types import DType, i32
from bitlathe.locks import cached_property

Factors: TypeAlias = Sequence[tuple[Expr, Expr]]  # For each k in turn, the weight and the activation of every sum.


@dataclass(frozen=True, slots=True)
class InstructionOperand:
    """A matrix in some vectors, one for each of its layout's steps. The IR holds them end to end, as one value."""

    element: DType
    layout: Layout

    @property
    def vector(self) -> DType:
        return self.element.vector(self.layout.length)

    @property
    def vectors(self) -> int:
        return self.layout.extent(Axis.STEP)

    def arranged(self, vectors: Sequence[Expr], layout: Layout) -> Expr:
        """This operand, from vectors that hold the same matrix in another layout."""
        return pick(vectors, layout.offset(self.layout.contents()))

    def rows(self, value: Expr) -> Expr:
        """The operand's elements in row-major order."""
        return pick(value, self.layout.offset(spatial(*self.layout.shape).contents()))


@dataclass(frozen=True, slots=True)
class TileUnit:
    """Two-dimensional registers, named by their numbers. They trade data only with memory, a vector to a row."""

    side: int  # There are `side` for activations, as many for weights, and `side` squared for sums.
    # It is given what each register will hold.
    configure: Callable[[Sequence[InstructionOperand]], Intrinsic] = field(repr=False)
    release: Intrinsic
    zero: Intrinsic
    load: Intrinsic  # It and `store` take a register, an address and the bytes between rows.
    store: Intrinsic


@dataclass(frozen=True, eq=False)
class Instruction:
    """`sums[m, n] += activations[m, k] * weights[n, k]`, on one tile of each.

    A lane of `sums` may have several slots. Each then takes the products of its own share of k, and `widen` adds them.
    """

    name: str
    sums: InstructionOperand
    weights: InstructionOperand
    activations: InstructionOperand
    llvm: str  # Spelled as for an `Intrinsic`, with the operands in the order above, or their tiles' numbers.
    operations: int = 1  # What it costs the vector units.
    per_cycle: float = 2  # The most that a core can start.
    odd_drag: float = 1  # How much longer it takes in a tile with an odd number of sums.
    latency: int = 4  # Cycles until its sums can be added to again.
    temporaries: int = 0  # Registers that it needs besides its operands.
    saturation: int | None = None  # The largest magnitude that two neighbouring products may add up to.
    widen_llvm: str | None = None
    assembly: str | None = None
    tiles: TileUnit | None = None  # Where its operands live, if not in vector registers.
    rounding: Callable[[Expr, Factors], Expr] | None = field(default=None, repr=False)  # Unless it is an fma a step.

    @property
    def height(self) -> int:
        """Rows of activations that it takes at once."""
        return self.sums.layout.shape[0]

    @cached_property
    def rows(self) -> int:
        """Rows of the weight that it takes at once."""
        return self.weights.layout.shape[0]

    @property
    def depth(self) -> int:
        return self.weights.layout.shape[1]

    @property
    def slots(self) -> int:
        return self.sums.layout.extent(Axis.SLOT)

    @property
    def is_integer(self) -> bool:
        return self.sums.element.is_integer

    @property
    def elements(self) -> tuple[DType, DType, DType]:
        return self.sums.element, self.weights.element, self.activations.element

    @cached_property
    def apply(self) -> Intrinsic:
        operands = (self.sums.vector, self.weights.vector, self.activations.vector)
        meaning = self._one_row if self.height == 1 else self._row_by_row
        return Intrinsic(self.name, operands, self.sums.vector, self.llvm, meaning, assembly=self.assembly)

    @cached_property
    def widen(self) -> Intrinsic | None:
        if self.widen_llvm is None:
            return None
        return Intrinsic("widen", (self.sums.vector,), i32.vector(self.rows), self.widen_llvm, self._add_slots)

    def _one_row(self, sums: Expr, weights: Expr, activations: Expr) -> Expr:
        share, wide = self.depth // self.slots, i32 if self.sums.element.bits < 32 else self.sums.element
        lane, slot = np.divmod(np.arange(sums.lanes), self.slots)
        own_copy = lane * self.depth if activations.lanes > self.depth else 0 * lane
        factors = [
            (
                pick(weights, self.weights.layout.offset((lane, k))).cast(wide),
                pick(activations, own_copy + k).cast(wide),
            )
            for k in (slot * share + step for step in range(share))
        ]
        if self.rounding:
            return self.rounding(sums, factors)
        if not self.is_integer:
            return multiply_add(sums, factors)
        products = [weight * activation for weight, activation in factors]
        if self.saturation is not None:
            products = [saturated(a + b, self.saturation) for a, b in zip(products[::2], products[1::2], strict=True)]
        return sums + sum(products[1:], products[0]).cast(sums.dtype)

    def _row_by_row(self, sums: Expr, weights: Expr, activations: Expr) -> Expr:
        row = replace(
            self,
            name=f"{self.name}_row",
            sums=replace(self.sums, layout=spatial(1, self.rows)),
            activations=replace(self.activations, layout=spatial(1, self.depth)),
        ).apply

        def row_of(operand: InstructionOperand, value: Expr, m: int) -> Expr:
            return pick(value, (operand.layout.offset((m, at)) for at in range(operand.layout.shape[1])))

        rows = [
            row(row_of(self.sums, sums, m), weights, row_of(self.activations, activations, m))
            for m in range(self.height)
        ]
        return self.sums.arranged([join(rows)], spatial(self.height, self.rows))

    def _add_slots(self, sums: Expr) -> Expr:
        first, *others = (pick(sums, range(slot, sums.lanes, self.slots)).cast(i32) for slot in range(self.slots))
        return sum(others, first)


def multiply_add(sums: Expr, factors: Factors) -> Expr:
    for weight, activation in factors:
        sums = fma(weight, activation, sums)
    return sums


def saturated(value: Expr, limit: int) -> Expr:
    return minimum(maximum(value, -limit - 1), limit)


def lanewise(
    lanes: int, depth: int, sums: DType, weights: DType, activations: DType, slots: int = 1
) -> tuple[InstructionOperand, InstructionOperand, InstructionOperand]:
    """The operands of an instruction whose every lane takes its own row of the weight and the same activations."""
    return (
        InstructionOperand(sums, spatial(1, lanes) * replicate(2, slots, Axis.SLOT)),
        InstructionOperand(weights, spatial(lanes, 1).spatial(1, depth, axis=Axis.SLOT)),
        InstructionOperand(activations, replicate(2, lanes).spatial(1, depth, axis=Axis.SLOT)),
    )


@dataclass(frozen=True, slots=True)
class Shuffle:
    """Each lane takes an entry of a table in registers, by the low bits of its index.

    A table that is shorter than a vector repeats to fill it. Indices are below 128.
    """

    name: str
    element: DType
    entries: int
    llvm: str  # Spelled as for an `Intrinsic`: {table} is a constant vector, and {0} the indices.
    operations: int = 1
