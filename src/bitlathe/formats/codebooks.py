"""Elements that spend their bits better than a table does: digits, several tables, vectors and trellises."""

import hashlib
import json
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias, cast, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitlathe.errors import FormatError
from bitlathe.formats.elements import TABLES, Element, Table, code_values, numbers, whole
from bitlathe.locks import cached_property

Signs: TypeAlias = Literal["each", "even"]

SIZES: Final = (1, 2, 4, 8)  # The values that one code may stand for.
RUN: Final = 32  # The columns of a trellis's stream.
STREAM_ORDER: Final = np.arange(RUN).reshape(-1, 4).T.ravel()  # Its columns: 0, 4, ..., 28, 1, 5, ..., 31.

_MOST_VECTORS: Final = 1 << 16
_PARITY_RUN: Final = 8


@dataclass(frozen=True)
class Radix(Table):
    """A table of 3, 5 or 6 values whose codes are the digits of a byte, as five trits are.

    A byte is its digits as a fraction, times 256 and rounded up. So multiplying it by the radix brings out the next.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radix not in (3, 5, 6):
            raise FormatError(f"digits in base {self.radix} save nothing. Give 3, 5 or 6 values, or use a Table.")

    @property
    def radix(self) -> int:
        return len(self.values)

    @property
    def digits(self) -> int:
        """The codes in a byte."""
        return max(count for count in range(8) if self.radix**count <= 256)

    def stored_bits(self, codes: int) -> int:
        return -(-codes // self.digits) * 8

    def joined(self, codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The bytes of the codes along the last axis."""
        number = np.zeros((*codes.shape[:-1], self.stored_bits(codes.shape[-1]) // 8), np.uint16)
        for place in range(self.digits):
            number *= self.radix
            digit = codes[..., place :: self.digits]
            number[..., : digit.shape[-1]] += digit
        whole = self.radix**self.digits
        return np.asarray((number * 256 + (whole - 1)) // whole, np.uint8)

    def split(self, bytes_: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The codes of the bytes along the last axis."""
        powers = self.radix ** np.arange(self.digits)
        digits = (np.outer(np.arange(256), powers) % 256 * self.radix >> 8).astype(np.uint8)
        return digits[bytes_].reshape(*bytes_.shape[:-1], bytes_.shape[-1] * self.digits)

    def __str__(self) -> str:
        return "trits" if self.values == TABLES["ternary"].values else f"radix_{Table(self.values)}"


class Searched(Element):
    """An element whose codes are found by a search. Two are equal if their declarations are."""

    name: str | None = None  # If it is built in.

    @abstractmethod
    def declaration(self) -> dict[str, Any]:
        """The element as JSON. The first key is its kind."""

    @property
    def is_scalar(self) -> bool:
        return False

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.declaration()).encode()).hexdigest()[:24]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Searched) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(bits={self.bits}, digest={self.digest!r})"

    def __str__(self) -> str:
        return self.name or f"{type(self).__name__.lower()}{self.bits}_{self.digest[:12]}"


class Tables(Searched):
    """Several tables of one length, of which each group takes the one that suits it."""

    def __init__(self, tables: ArrayLike) -> None:
        self.tables = tuple(map(Table, numbers(tables, "a list of tables", [[-3, -1, 1, 3], [-2, 0, 2, 4]]).tolist()))
        if len(self.tables) < 2 or self.index_bits > 8:
            raise FormatError(
                f"there are {len(self.tables)} tables. Give at least two, whose number and code fit 8 bits together."
            )

    @property
    def bits(self) -> int:
        return self.tables[0].bits

    @property
    def index_bits(self) -> int:
        """A code, and above it the number of its group's table."""
        return self.bits + (len(self.tables) - 1).bit_length()

    def table(self) -> NDArray[np.float32]:
        return np.resize(np.concatenate([*map(code_values, self.tables)]), 1 << self.index_bits)

    def declaration(self) -> dict[str, Any]:
        return {"tables": [plain(each.values) for each in self.tables]}


class Codebook(Searched):
    """Vectors of 2, 4 or 8 values. A code picks one, for so many neighbours in a row.

    With `signs="each"`, a bit for each value follows the vector's number, and negates that value. With "even", each 8
    values have an even number of those bits set, and the last is left out. A code then covers all 8.
    """

    def __init__(self, vectors: ArrayLike, *, signs: Signs | None = None) -> None:
        self.vectors, self.signs = numbers(vectors, "a codebook", [[-1, 0], [0, 1], [1, -1], [1, 1]]), signs
        self.vectors.flags.writeable = False
        if not 2 <= len(self.vectors) <= _MOST_VECTORS or self.length not in SIZES[1:]:
            raise FormatError(
                f"a codebook has {len(self.vectors)} vectors of {self.length} values. "
                f"Use 2 to {_MOST_VECTORS:,} vectors, of 2, 4 or 8."
            )
        if signs is not None and (not isinstance(signs, str) or signs not in get_args(Signs)):
            raise FormatError(f"signs is {signs!r:.40}. Use 'each' or 'even', or leave it out.")
        if self.bits > 32:
            raise FormatError(f"a code for 8 of these values would take {self.bits} bits, over 32. Use signs='each'.")

    @property
    def length(self) -> int:
        """The values in a vector."""
        return int(self.vectors.shape[1])

    @property
    def size(self) -> int:
        return _PARITY_RUN if self.signs == "even" else self.length

    @property
    def index_bits(self) -> int:
        return (len(self.vectors) - 1).bit_length()

    @property
    def first_sign(self) -> int:
        """The bit of a code at which its signs start."""
        return self.size // self.length * self.index_bits

    @property
    def bits(self) -> int:
        return self.first_sign + (self.size - (self.signs == "even") if self.signs else 0)

    def table(self) -> NDArray[np.float32]:
        """The vectors end to end, repeated to fill the indices, and then any negatives of them."""
        values = np.resize(self.vectors, self.length << self.index_bits)
        return np.concatenate([values, -values]) if self.signs else values

    def levels(self, codes: NDArray[Any]) -> NDArray[np.float32]:
        starts, mask = np.arange(0, self.first_sign, self.index_bits, dtype=np.uint32), (1 << self.index_bits) - 1
        values = code_values(self).reshape(-1, self.length)[codes[..., None] >> starts & mask]
        values = values.reshape(*codes.shape, self.size)
        if self.signs:
            patterns = np.arange(1 << self.bits - self.first_sign)
            patterns |= (np.bitwise_count(patterns) & 1) << self.bits - self.first_sign
            factors = (1 - 2 * (patterns[:, None] >> np.arange(self.size) & 1)).astype(np.float32)
            values *= factors[codes >> self.first_sign]
        return np.asarray(values.reshape(len(codes), codes.shape[1] * self.size))

    def declaration(self) -> dict[str, Any]:
        return {"codebook": plain(self.vectors)} | ({"signs": self.signs} if self.signs else {})


class Trellis(Searched):
    """Overlapping codes: a value takes `bits` bits, and is looked up by a wider window on a stream of them.

    `window` is a table of a power of two of values, or a `Function`. Each 32 columns of a row are one stream, in
    `STREAM_ORDER`. A value's window is its own code, with those that follow above it, and zeros after the last.
    """

    def __init__(self, window: ArrayLike | Element, bits: int) -> None:
        self.window = window if isinstance(window, Element) else Table(cast(Any, window))
        self._bits = whole(bits, "bits")
        source = self.window
        is_table = type(source) is Table and len(source.values) == 1 << source.bits
        if not is_table and not (isinstance(source, Searched) and "function" in source.declaration()):
            raise FormatError(f"a trellis cannot look up {source}. Give 4, 8, ... or 256 values, or a Function.")
        if source.size > 1:
            raise FormatError(f"a trellis's function gives {source.size} values. Return one.")
        if not 1 <= self.bits < min(source.bits, 9):
            raise FormatError(
                f"a trellis cannot advance by {self.bits} bits through a window of {source.bits}. "
                "Use 1 to 8 bits, and a wider window."
            )

    @property
    def bits(self) -> int:
        return self._bits

    @property
    def run(self) -> int:
        return RUN

    @property
    def index_bits(self) -> int:
        return self.window.bits

    def table(self) -> NDArray[np.float32]:
        return self.window.table()

    def levels(self, codes: NDArray[Any]) -> NDArray[np.float32]:
        dtype = np.min_scalar_type((1 << self.index_bits) - 1)
        runs = codes.reshape(len(codes), codes.shape[1] // RUN, RUN // 4, 4)
        streams = runs.transpose(3, 2, 0, 1).astype(dtype, order="C").reshape(RUN, *runs.shape[:2])
        for place in reversed(range(RUN - 1)):
            streams[place] |= streams[place + 1] << self.bits
        windows = (streams & (1 << self.index_bits) - 1).reshape(4, RUN // 4, *runs.shape[:2]).transpose(2, 3, 1, 0)
        return np.asarray(code_values(self).take(windows.reshape(codes.shape)))

    def declaration(self) -> dict[str, Any]:
        window = self.window.declaration() if isinstance(self.window, Searched) else plain(self.table())
        return {"trellis": window, "bits": self.bits}


def plain(values: Any) -> list[Any]:
    """An array as lists for JSON, of integers if all of its values are whole."""
    array = np.asarray(values, np.float64)
    is_whole = (array == np.rint(array)).all() and np.abs(array).max() < 1 << 31
    return list(array.astype(int if is_whole else float).tolist())
