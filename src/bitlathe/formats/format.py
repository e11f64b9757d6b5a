"""A number format: an element, the block that shares a scale, and the formats of what the block shares."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Final, Literal, TypeAlias

from bitlathe.errors import FormatError
from bitlathe.formats.built_in import ELEMENTS
from bitlathe.formats.codebooks import Radix, Tables
from bitlathe.formats.elements import E8M0, TABLES, Element, Float, Int, Table, code_values, whole

Shape: TypeAlias = tuple[int, int]
Group: TypeAlias = int | Shape | Literal["tensor"] | None

PARTS: Final = ("scale", "zero", "minimum", "table")
_MOST_LEVELS: Final = 2
_WIDEST_ROTATION: Final = 1024


@dataclass(frozen=True, slots=True)
class Format:
    """How a matrix is stored: each value is `(element - zero) * scale + minimum`.

    One scale, and one zero point or minimum, serve a `group`: so many neighbours along a row, a block of (rows,
    columns), each row (None), or the "tensor". Each of the three is a matrix in a format of its own, whose group counts
    its own entries. `scale` defaults to f16 for weights and f32 for activations. An unsigned integer with no minimum
    gets a zero point of its own type. Floats of 16 bits or more stand for themselves.

    With a `rotation`, it is each row's Hadamard transform that is stored so, in blocks of up to so many columns.
    """

    element: Element
    group: Group = None
    scale: "Format | None" = None
    _: KW_ONLY
    zero: "Format | None" = None
    minimum: "Format | None" = None
    table: "Format | None" = None  # For `Tables`: which of them a group takes. It is filled in.
    rotation: int | None = None

    def __hash__(self) -> int:
        return hash((self.element.bits, self.group))  # Every call looks its code up by it, and a table is long.

    def __post_init__(self) -> None:
        if not isinstance(self.element, Element):
            raise FormatError(f"{self.element!r:.40} is not an element. Use an Int, a Float, a Table or the like.")
        object.__setattr__(self, "group", _checked_group(self.group))
        for role, part in self.parts.items():
            if not isinstance(part, Format):
                raise FormatError(f"a {role} cannot be {part!r:.40}. Use a format, such as Format(Float(5, 10)).")
            if role != "scale" and part.element == E8M0:
                raise FormatError(f"a {role} cannot be e8m0, which has no zero. Use Format(Float(5, 10)).")
            if part.rotation or not part.element.is_scalar or isinstance(part.element, Radix):
                raise FormatError(f"a {role} cannot be in {part}. Use an Int, a Float or a Table, with no rotation.")
        if (self.element.is_wide or self.element == E8M0) and (self.group is not None or self.parts or self.rotation):
            raise FormatError(f"{self.element} has no scale, so it takes no group, scale or rotation. Leave them out.")
        if self.rotation is not None:
            object.__setattr__(self, "rotation", _checked_rotation(self.rotation))
        if self.table not in (None, _choices(self.element)):
            raise FormatError(f"{self.element} cannot have its table picked by {self.table}. Leave `table` out.")
        if self.zero and (self.minimum or isinstance(self.element, Float | Table)):
            raise FormatError("a zero point needs an Int with no minimum. Give a minimum alone.")
        is_bare = self.zero == Format(self.zero.element) if self.zero and isinstance(self.element, Int) else False
        if self.zero and is_bare and not _covers(self.zero.element, self.element):
            raise FormatError(f"{self.zero} cannot hold every zero point of {self.element}. Use that element itself.")
        if self.minimum and self.minimum.scale == Format(E8M0) and not _covers(self.minimum.element, Int(1)):
            raise FormatError(f"a minimum in {self.minimum} cannot be negative. Give it a signed element.")
        if self._levels > _MOST_LEVELS:
            raise FormatError(
                f"the scales of {self.element} are {self._levels} levels deep. Use at most {_MOST_LEVELS}."
            )

    @property
    def parts(self) -> dict[str, "Format"]:
        """What a block shares, by its role."""
        return {role: part for role in PARTS if (part := getattr(self, role)) is not None}

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None

    @property
    def has_outer_scale(self) -> bool:
        """Whether its scales have scales of their own."""
        return self.scale is not None and self.scale.is_scaled

    @property
    def group_width(self) -> int | None:
        """The columns that share a scale, unless that is all of them."""
        width = self.group[1] if isinstance(self.group, tuple) else self.group
        return width if isinstance(width, int) else None

    def completed(self, scale: "Format") -> "Format":
        """This format with every default filled in. `scale` is the default format of scales."""
        if self.element.is_wide:
            return self
        parts = {role: _completed_part(role, part, scale) for role, part in self.parts.items()}
        if isinstance(self.element, Int) and not self.element.signed and parts.keys() <= {"scale"}:
            parts["zero"] = Format(self.element)
        return self.with_parts(self.group, {"scale": scale, "table": _choices(self.element), **parts})

    def with_parts(self, group: Group, parts: Mapping[str, "Format | None"]) -> "Format":
        """The same element and rotation, with another group and with only these parts."""
        scale, zero, minimum, table = map(parts.get, PARTS)
        return Format(self.element, group, scale, zero=zero, minimum=minimum, table=table, rotation=self.rotation)

    def rotation_block(self, columns: int) -> int:
        """The columns that are rotated together: the most, up to its `rotation`, that a row is whole blocks of."""
        return math.gcd(self.rotation or 1, columns or 1)

    def block(self, shape: Shape) -> Shape:
        """The rows and columns of a matrix that share a scale."""
        rows, columns = max(shape[0], 1), max(shape[1], 1)
        match self.group:
            case None:
                return 1, columns
            case int(width):
                return 1, min(width, columns)
            case (height, width):
                return min(height, rows), min(width, columns)
        return rows, columns

    def part_shape(self, shape: Shape) -> Shape:
        """The shape of a matrix's scales, zero points or minimums. Blocks at the edges may be short."""
        height, width = self.block(shape)
        return -(-shape[0] // height), -(-shape[1] // width)

    def rows_together(self, shape: Shape) -> int:
        """A matrix can be cut at any multiple of so many rows, and its pieces will share nothing."""
        inner = (part.rows_together(self.part_shape(shape)) for part in self.parts.values())
        return self.block(shape)[0] * math.lcm(*inner)

    def bits(self, shape: Shape) -> int:
        """The bits of a matrix's codes and of all its parts, with no padding."""
        own = shape[0] * self.element.stored_bits(self.element.code_count(shape[1]))
        return own + sum(part.bits(self.part_shape(shape)) for part in self.parts.values())

    def bits_per_element(self, shape: Shape) -> float:
        shape = max(shape[0], 1), max(shape[1], 1)
        return self.bits(shape) / math.prod(shape)

    def nbytes(self, rows: int, columns: int) -> int:
        return -(-self.bits((rows, columns)) // 8)

    @property
    def _levels(self) -> int:
        return max((1 + part._levels for part in self.parts.values()), default=int(self.group is not None))

    def __str__(self) -> str:
        """The name that means this format for weights, or else its declaration. No other format prints the same."""
        if self.rotation:
            return f"{replace(self, rotation=None)}_h{self.rotation}"
        with suppress(FormatError):  # Its defaults may make it too deep, and e8m0 takes none.
            full = self.completed(F16)
            if full == Format(self.element, self.group).completed(F16):
                name = f"{self.element}{_group_suffix(self.group)}"
                return f"{name}_row" if name in BUILT_IN else name
            named = (name for name, format in BUILT_IN.items() if format.completed(F16) == full)
            return next(named, _spelled_out(full))
        return _spelled_out(self)


def _spelled_out(format: Format) -> str:
    """A name with every part and no default, as in `int4_g32(scale=f32)`. A part with no brackets is unscaled."""
    parts = ", ".join(f"{role}={_spelled_out(part)}" for role, part in format.parts.items())
    return f"{format.element}{_group_suffix(format.group)}{f'({parts})' if parts else ''}"


def _checked_group(group: object) -> Group:
    if group is None or (isinstance(group, str) and group == "tensor"):
        return group  # type: ignore[return-value]
    sides = group if isinstance(group, tuple | list) else (1, group)
    if isinstance(group, str) or len(sides) != 2 or min(whole(side, "group") for side in sides) <= 0:
        raise FormatError(f'a group is {group!r:.40}. Use a positive number, (rows, columns), "tensor" or None.')
    rows, columns = map(int, sides)
    return columns if rows == 1 else (rows, columns)


def _checked_rotation(rotation: object) -> int:
    block = whole(rotation, "rotation")
    if not 2 <= block <= _WIDEST_ROTATION or block.bit_count() > 1:
        raise FormatError(
            f"a rotation has blocks of {block}. Use a power of two up to {_WIDEST_ROTATION}, such as 128."
        )
    return block


def _choices(element: Element) -> Format | None:
    """The format of the numbers of the groups' tables, if it has several."""
    return Format(Int(element.index_bits - element.bits, signed=False)) if isinstance(element, Tables) else None


def _covers(outer: Element, inner: Element) -> bool:
    if outer.is_wide:
        return True
    values, wanted = code_values(outer), code_values(inner)
    return bool((values <= wanted.min()).any() and (values >= wanted.max()).any())


def _completed_part(role: str, part: Format, scale: Format) -> Format:
    if part.group is None and not part.parts and (role in ("zero", "table") or isinstance(part.element, Float)):
        return part  # It stands for itself.
    inner = {name: _completed_part(name, each, scale) for name, each in part.parts.items()}
    return part.with_parts(part.group, {"scale": scale} | inner)


def _group_suffix(group: Group) -> str:
    match group:
        case int(width):
            return f"_g{width}"
        case (height, width):
            return f"_g{height}x{width}"
    return "_tensor" if group else ""


class _Tf32(Format):
    """f32 activations that a GPU's tensor cores may round to 10 bits of mantissa, together with the weights."""

    def __str__(self) -> str:
        return "tf32"


TF32: Final = _Tf32(Float(8, 23))
F32: Final = Format(Float(8, 23))
F16: Final = Format(Float(5, 10))
BF16: Final = Format(Float(8, 7))

_POWER_OF_TWO: Final = Format(E8M0)
_UINT: Final = {bits: Int(bits, signed=False) for bits in (2, 4, 5, 6)}
_Q4_K: Final = Format(_UINT[4], 32, Format(_UINT[6], 8, F16), minimum=Format(_UINT[6], 8, F16))


def _odd_multiples(count: int, unit: float, group: int) -> Format:
    """The scales of GGUF's codebooks."""
    return Format(Table([(2 * code + 1) * unit for code in range(count)]), group, F16)


# Besides these, a name is an element and a group: see `parse_format`.
BUILT_IN: Final = {
    "nf4": Format(TABLES["nf4"], 64),
    "mxfp8": Format(Float(4, 3), 32, _POWER_OF_TWO),
    "mxfp8_e5m2": Format(Float(5, 2), 32, _POWER_OF_TWO),
    "mxfp6": Format(Float(2, 3), 32, _POWER_OF_TWO),
    "mxfp6_e3m2": Format(Float(3, 2), 32, _POWER_OF_TWO),
    "mxfp4": Format(Float(2, 1), 32, _POWER_OF_TWO),
    "mxint8": Format(TABLES["fixed8"], 32, _POWER_OF_TWO),
    "nvfp4": Format(Float(2, 1), 16, Format(Float(4, 3), "tensor", F32)),
    "q4_0": Format(Int(4), 32),
    "q4_1": Format(_UINT[4], 32, minimum=F16),
    "q5_0": Format(Int(5), 32),
    "q5_1": Format(_UINT[5], 32, minimum=F16),
    "q8_0": Format(Int(8), 32),
    "q2_k": Format(_UINT[2], 16, Format(_UINT[4], 16, F16), minimum=Format(_UINT[4], 16, F16)),
    "q3_k": Format(Int(3), 16, Format(Int(6), 16, F16)),
    "q4_k": _Q4_K,
    "q5_k": replace(_Q4_K, element=_UINT[5]),
    "q6_k": Format(Int(6), 16, Format(Int(8), 16, F16)),
    "iq4_nl": Format(TABLES["iq4"], 32),
    "iq4_xs": Format(TABLES["iq4"], 32, Format(Int(6), 8, F16)),
    "iq3_s": Format(ELEMENTS["grid3_s"], 32, _odd_multiples(16, 1, 8)),
    "iq3_xxs": Format(ELEMENTS["grid3_xxs"], 32, _odd_multiples(16, 1 / 4, 8)),
    "iq2_s": Format(ELEMENTS["grid2_s"], 16, _odd_multiples(16, 1 / 8, 16)),
    "iq2_xs": Format(ELEMENTS["grid2_xs"], 16, _odd_multiples(16, 1 / 8, 16)),
    "iq2_xxs": Format(ELEMENTS["grid2_xxs"], 32, _odd_multiples(16, 1 / 8, 8)),
    "iq1_m": Format(ELEMENTS["grid1_m"], 16, _odd_multiples(8, 1, 16)),
    "iq1_s": Format(ELEMENTS["grid1_s"], 32, _odd_multiples(8, 1, 8), zero=Format(Table([-1 / 8, 1 / 8]))),
    "tq2_0": Format(TABLES["ternary"], 256),
    "tq1_0": Format(ELEMENTS["trits"], 256),
}
