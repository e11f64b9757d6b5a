"""What a product reads: an array through an index map, encoded activations, or a packed weight.

Each kind is indexed by expressions of the product's loops, which may hold loaded values. That gives gathered rows, and
weights that are picked at run time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from bitlathe.analysis.access_patterns import accesses_of
from bitlathe.analysis.nest import Access
from bitlathe.analysis.subspaces import unit_vector
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.ir.expr import Cast, Expr, Var
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.loops import Loops
from bitlathe.ir.tile import Tile
from bitlathe.ir.walk import loads


class Operand(Composite, ABC):
    """One factor of a contraction."""

    __slots__ = ()

    @abstractmethod
    def tile(self, rows: int, depth: int) -> Tile:
        """The part that a product of so many rows or columns reads, as it lies in memory."""

    @abstractmethod
    def accesses(self, loops: Sequence[Var], own: Loops, exact: bool) -> list[Access]:
        """What it reads in a nest of `loops`, of which it moves along its `own`. The main access comes first."""

    @abstractmethod
    def mapped(self, function: Callable[[Expr], Expr]) -> Self:
        """A copy with `function` applied to each of its expressions of the product's loops."""

    @property
    def name(self) -> str | None:
        """The name of the user's array, if a kernel should be known by it."""
        return None

    @property
    def layout(self) -> ActivationLayout | None:
        """How it was encoded for an instruction, which the product must then use."""
        return None

    @property
    def decoder(self) -> Decoder | None:
        """What reads it, if it is packed in strips."""
        return None


@dataclass(frozen=True, slots=True)
class ArrayOperand(Operand):
    """Any expression of the product's loops."""

    value: Expr

    def tile(self, rows: int, depth: int) -> Tile:
        return Tile((rows, depth), (self.value.source if isinstance(self.value, Cast) else self.value).dtype)

    def accesses(self, loops: Sequence[Var], own: Loops, exact: bool) -> list[Access]:
        return accesses_of(loops, loads(self.value), None, exact)

    def mapped(self, function: Callable[[Expr], Expr]) -> Self:
        return replace(self, value=function(self.value))


@dataclass(frozen=True, slots=True)
class EncodedOperand(Operand):
    """Activations that are stored for an instruction. The last loop of the sum runs along their rows."""

    activations: Activations
    row: Expr  # The one that the product's other loops read.

    def tile(self, rows: int, depth: int) -> Tile:
        return Tile((rows, depth), self.layout.format if self.layout.format.is_scaled else self.layout.dtype)

    def accesses(self, loops: Sequence[Var], own: Loops, exact: bool) -> list[Access]:
        (stored,) = accesses_of(loops, [self.activations.values[self.row, own.variables[-1]]], None, exact)
        return [Access("activations", stored.subscripts, 8 * self.layout.bytes_per_column)]

    def mapped(self, function: Callable[[Expr], Expr]) -> Self:
        return replace(self, row=function(self.row))

    @property
    def layout(self) -> ActivationLayout:
        return self.activations.layout


@dataclass(frozen=True, slots=True)
class PackedOperand(Operand):
    """A packed weight, with a row for each of the product's columns and a column for each step of its sum."""

    weight: Decoder
    first_strip: Expr  # Where each batch's rows begin.

    def tile(self, rows: int, depth: int) -> Tile:
        return self.weight.packing.tile

    def accesses(self, loops: Sequence[Var], own: Loops, exact: bool) -> list[Access]:
        moving = (unit_vector(at, len(loops)) for at, var in enumerate(loops) if var in own.variables)
        packing = self.weight.packing
        return [Access("weight", tuple(moving), packing.format.bits_per_element(packing.shape))]

    def mapped(self, function: Callable[[Expr], Expr]) -> Self:
        return replace(self, first_strip=function(self.first_strip))

    @property
    def name(self) -> str:
        return self.weight.planes[0].name.removesuffix(".codes")

    @property
    def decoder(self) -> Decoder:
        return self.weight
