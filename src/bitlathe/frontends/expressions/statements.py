"""A parsed expression with its sizes and formats, checked against each other, and the nest of each statement."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Final

from bitlathe.analysis.nest import Access, Nest
from bitlathe.errors import ExpressionError, FormatError
from bitlathe.formats.format import F32, Format
from bitlathe.formats.names import weight_format
from bitlathe.frontends.expressions.notation import Reference, Statement, parse, pointing

LARGEST_EXTENT: Final = 1 << 31
_MOST_ELEMENTS: Final = 1 << 56  # In an array, so that its bits can be counted in 64.


@dataclass(frozen=True, slots=True)
class Statements:
    text: str
    statements: tuple[Statement, ...]
    sizes: Mapping[str, int]
    formats: Mapping[str, Format]  # Of every array.

    @staticmethod
    def parse(text: str, sizes: Mapping[str, int], formats: Mapping[str, str | Format]) -> "Statements":
        statements = parse(text)
        references = [reference for s in statements for reference in (s.output, *s.inputs)]
        loops = [*dict.fromkeys(loop for reference in references for loop in reference.loops)]
        arrays = [*dict.fromkeys(reference.array for reference in references)]
        if missing := [loop for loop in loops if loop not in sizes]:
            example = ",".join(f"{loop}={sizes.get(loop, 1024)!s:.20}" for loop in loops)
            position = next(reference.position for reference in references if missing[0] in reference.loops)
            raise pointing(text, position, f"no size is given for {', '.join(missing)}. Give sizes such as {example}.")
        for kind, given, known in (("loop", sizes, loops), ("array", formats, arrays)):
            if unknown := [name for name in given if name not in known]:
                raise ExpressionError(f"the expression has no {kind} {unknown[0]!r:.40}. It has {', '.join(known)}.")
        for loop, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, Integral) or not 0 < int(size) <= LARGEST_EXTENT:
                raise ExpressionError(f"the size of {loop} is {size!r:.40}. Use a whole number from 1 to 2**31.")
        parsed = {array: _format(array, formats.get(array, F32)) for array in arrays}
        result = Statements(text, statements, {loop: int(sizes[loop]) for loop in loops}, parsed)
        for reference in references:
            if math.prod(result.shape(reference.array)) > _MOST_ELEMENTS:
                raise pointing(
                    text, reference.position, f"{reference.array} has over 2**56 elements. Use smaller sizes."
                )
        for output in (statement.output for statement in statements):
            if result.reach(output) != result.box(output.array):
                message = f"{output.array} is read beyond the part of it that is written here. Check the sizes."
                raise pointing(text, output.position, message)
        return result

    @property
    def results(self) -> list[str]:
        """The arrays that are written, and that no later statement reads."""
        read = {reference.array for statement in self.statements for reference in statement.inputs}
        return [statement.output.array for statement in self.statements if statement.output.array not in read]

    def reach(self, reference: Reference) -> list[tuple[int, int]]:
        return [subscript.reach(self.sizes) for subscript in reference.subscripts]

    def box(self, array: str) -> list[tuple[int, int]]:
        """The least and the greatest index that any statement uses, along each dimension."""
        reaches = [self.reach(r) for s in self.statements for r in (s.output, *s.inputs) if r.array == array]
        return [(min(low for low, _ in ends), max(high for _, high in ends)) for ends in zip(*reaches, strict=True)]

    def shape(self, array: str) -> list[int]:
        return [high - low + 1 for low, high in self.box(array)]

    def nest(self, statement: Statement) -> Nest:
        loops = statement.loops

        def access(reference: Reference) -> Access:
            rows = tuple(tuple(s.weights.get(loop, 0) for loop in loops) for s in reference.subscripts)
            *leading, width = [1, *self.shape(reference.array)]
            bits = self.formats[reference.array].bits_per_element((math.prod(leading), width))
            offsets = tuple(subscript.offset for subscript in reference.subscripts)
            return Access(reference.array, rows, bits, reference is statement.output, offsets)

        accesses = dict.fromkeys(map(access, (statement.output, *statement.inputs)))
        return Nest(tuple(loops), tuple(self.sizes[loop] for loop in loops), tuple(accesses))


def is_expression(subject: str | os.PathLike[str]) -> bool:
    """A folder is a model whatever its name. Otherwise an expression is told by signs that no model's name has."""
    return isinstance(subject, str) and not os.path.isdir(subject) and bool(re.search(r"[][=*,+]|^\s*$", subject))


def _format(array: str, name: str | Format) -> Format:
    try:
        return weight_format(name)
    except FormatError as error:
        raise FormatError(f"for {array}: {error}") from None
