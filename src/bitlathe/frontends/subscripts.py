"""NumPy's einsum subscripts, matched to the operands' shapes. A sum in parentheses is an index map, as in `c(x+r)`."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.errors import ExpressionError, ShapeError
from bitlathe.frontends.expressions.notation import MOST_CHARACTERS, parse_subscript, pointing
from bitlathe.graph.ops.einsum import Subscript

MOST_OPERANDS: Final = 16
MOST_LOOPS: Final = 32
_ITEM: Final = re.compile(r"\.\.\.|\([^()]*\)|[^ ]")


@dataclass(frozen=True, slots=True)
class Equation:
    operands: tuple[tuple[Subscript, ...], ...]
    output: tuple[str, ...]
    sizes: dict[str, int]


def parse_equation(text: str, shapes: Sequence[tuple[int, ...]]) -> Equation:
    if len(text) > MOST_CHARACTERS:
        raise ExpressionError(f"the subscripts have {len(text):,} characters. The limit is {MOST_CHARACTERS:,}.")
    left, arrow, _ = text.partition("->")
    ends = [*(comma.start() for comma in re.finditer(",", left)), len(left)]
    if len(ends) != len(shapes):
        raise ExpressionError(f"{text!r:.80} names {len(ends)} operands, but {len(shapes)} were given. Match them.")
    terms = [_term(text, start + 1, end) for start, end in zip([-1, *ends], ends, strict=False)]
    operands = [_expanded(term, shape, number) for number, (term, shape) in enumerate(zip(terms, shapes, strict=True))]
    uses = Counter(loop for operand in operands for subscript in operand for loop in subscript.weights)
    if len(uses) > MOST_LOOPS:
        raise ExpressionError(
            f"these subscripts make {len(uses)} loops, and the limit is {MOST_LOOPS}. Merge some axes."
        )
    broadcast = [_unnamed(place) for place in reversed(range(MOST_LOOPS)) if _unnamed(place) in uses]
    if arrow:
        output = _output(text, len(left) + len(arrow), uses, broadcast)
    else:
        output = [*broadcast, *sorted(loop for loop, count in uses.items() if count == 1 and loop not in broadcast)]

    sizes = _plain_sizes(operands, shapes)
    for number, (operand, shape) in enumerate(zip(operands, shapes, strict=True)):
        for axis, (subscript, extent) in enumerate(zip(operand, shape, strict=True)):
            if subscript.loop is None:
                _fit_window(subscript, extent, sizes, f"axis {axis} of operand {number}")
    repeated = (
        tuple(
            Subscript({}) if s.loop and extent < sizes[s.loop] else s for s, extent in zip(operand, shape, strict=True)
        )
        for operand, shape in zip(operands, shapes, strict=True)
    )
    return Equation(tuple(repeated), tuple(output), sizes)


def _unnamed(place: int) -> str:
    """The loop of an axis that `...` stands for, counted from the last of them."""
    return f"...{place}"


def _term(text: str, start: int, end: int) -> list[Subscript | None]:
    """The subscripts of one operand or of the output, with None in the place of `...`."""
    items: list[Subscript | None] = []
    for item in _ITEM.finditer(text, start, end):
        if item[0] == "..." and None not in items:
            items.append(None)
        elif item[0].startswith("(") and len(item[0]) > 1:
            items.append(parse_subscript(text, item.start() + 1, item.end() - 1))
        elif item[0] in string.ascii_letters:
            items.append(Subscript({item[0]: 1}))
        else:
            message = f"{item[0]!r} cannot stand here. Use letters, one '...', or a sum in parentheses such as (x+r)."
            raise pointing(text, item.start(), message)
    return items


def _expanded(term: list[Subscript | None], shape: tuple[int, ...], number: int) -> list[Subscript]:
    named = len(term) - (None in term)
    if len(shape) < named or (len(shape) > named and None not in term):
        raise ShapeError(
            f"operand {number} has shape {shape}, but {named} subscripts. Give one for each axis, or use '...'."
        )
    spare = [Subscript({_unnamed(place): 1}) for place in reversed(range(len(shape) - named))]
    return [subscript for item in term for subscript in (spare if item is None else [item])]


def _output(text: str, start: int, uses: Counter[str], broadcast: list[str]) -> list[str]:
    term, loops = _term(text, start, len(text)), []
    for subscript, item in zip(term, _ITEM.finditer(text, start), strict=True):
        if subscript is None:
            loops += broadcast
        elif subscript.loop is None or subscript.loop not in uses or subscript.loop in loops:
            message = f"the output cannot have {item[0]} here. It takes letters of the inputs, each at most once."
            raise pointing(text, item.start(), message)
        else:
            loops.append(subscript.loop)
    if broadcast and None not in term:
        raise pointing(text, start, "the inputs' '...' stands for some axes, so the output needs a '...' too.")
    return loops


def _plain_sizes(operands: list[list[Subscript]], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The extent of each loop that indexes an axis alone. Between operands, an axis of 1 broadcasts."""
    sizes: dict[str, int] = {}
    for number, (operand, shape) in enumerate(zip(operands, shapes, strict=True)):
        own: dict[str, int] = {}
        for loop, extent in ((s.loop, extent) for s, extent in zip(operand, shape, strict=True) if s.loop):
            known = sizes.get(loop, 1)
            if own.setdefault(loop, extent) != extent or (known != extent and 1 not in (known, extent)):
                name = "an axis of '...'" if loop.startswith("...") else f"subscript {loop}"
                raise ShapeError(
                    f"{name} has size {extent} in operand {number}, of shape {shape}, but "
                    f"{known if own[loop] == extent else own[loop]} before. Make them equal."
                )
            sizes[loop] = known if extent == 1 else extent
    return sizes


def _fit_window(subscript: Subscript, extent: int, sizes: dict[str, int], place: str) -> None:
    """A loop whose size nothing else gives takes every step that stays inside the axis."""
    unknown = [loop for loop in subscript.weights if loop not in sizes]
    if len(unknown) > 1 or any(subscript.weights[loop] < 0 for loop in unknown):
        raise ShapeError(
            f"the size of {' and '.join(unknown)} cannot be told from {place}. "
            "In parentheses, one loop may be new, and must count upwards; the others must stand alone in some operand."
        )
    low, high = subscript.reach(sizes)
    if low < 0 or high >= extent:
        raise ShapeError(f"{place} has size {extent}, but its subscript runs from {low} to {high}. Pad the operand.")
    sizes.update((loop, (extent - 1 - high) // subscript.weights[loop] + 1) for loop in unknown)
