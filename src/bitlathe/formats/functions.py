"""An element whose decoder a user writes. The function is called once, and what it does is kept as data."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Final, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import FormatError
from bitlathe.formats.codebooks import SIZES, Searched
from bitlathe.formats.elements import code_values, whole

Word = TypeVar("Word")  # An array or an expression of u32.
Term: TypeAlias = int | str  # A constant, "code", or "$3" for the result of the step with that number.
Step: TypeAlias = tuple[Term, str, Term]

_CODE: Final = "code"
_MOST_BITS: Final = 16
_MOST_STEPS: Final = 256
_OPERATORS: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
_ALLOWED: Final = f"Use only {' '.join(_OPERATORS)} and ~, on the code and on whole numbers."


class Function(Searched):
    """A code of up to 16 `bits`, which `decode` turns into one integer, or into a list of 2, 4 or 8.

    It computes as NumPy's uint32 does, wrapping around, and each result is then read as signed.
    """

    def __init__(self, decode: Callable[[Any], Any], bits: int) -> None:
        self._bits, steps = whole(bits, "bits"), list[Step]()
        if not 1 <= self.bits <= _MOST_BITS:
            raise FormatError(f"a function's code has {self.bits} bits. Use 1 to {_MOST_BITS}.")
        try:
            returned = decode(_Traced(_CODE, steps))
        except (TypeError, AttributeError, IndexError) as error:
            raise FormatError(f"a format's function failed: {error}. {_ALLOWED}") from error
        self.steps, self.results = steps, [*map(_term, returned if isinstance(returned, list | tuple) else [returned])]
        if self.size not in SIZES:
            raise FormatError(f"a function returns {self.size} values. Return 1, 2, 4 or 8.")
        values = code_values(self)
        if np.abs(values).max() >= 1 << 24 or np.ptp(values) == 0:
            raise FormatError(
                f"a function's values run from {values.min():.0f} to {values.max():.0f}. "
                "Make them differ, and mask or shift them to within 2**24 of zero."
            )

    @staticmethod
    def declared(steps: object, results: object, bits: Any) -> "Function":
        """From the lists in a declaration. They are only data: nothing in them is run."""
        is_step = lambda step: isinstance(step, list) and len(step) == 3 and str(step[1]) in _OPERATORS  # noqa: E731
        if not (isinstance(steps, list) and all(map(is_step, steps)) and isinstance(results, list)):
            raise FormatError(f'a function is {steps!r:.80}. Give steps such as ["code", ">>", 4], and its "results".')
        return Function(lambda code: _evaluate(steps, results, code, lambda n: _Traced(_term(n), code.steps)), bits)

    @property
    def bits(self) -> int:
        return self._bits

    @property
    def size(self) -> int:
        return len(self.results)

    def apply(self, code: Word, constant: Callable[[int], Word]) -> list[Word]:
        """Its results for a code of any type that has u32's operators. `constant` makes a number of that type."""
        return _evaluate(self.steps, self.results, code, constant)

    def table(self) -> NDArray[np.float32]:
        """Each code's values, end to end."""
        codes = np.arange(1 << self.bits, dtype=np.uint32)
        results = self.apply(codes, lambda number: np.full_like(codes, number))
        return np.stack(results, axis=1).view(np.int32).astype(np.float32).ravel()

    def levels(self, codes: NDArray[Any]) -> NDArray[np.float32]:
        values = code_values(self).reshape(-1, self.size)[codes]
        return np.asarray(values.reshape(len(codes), codes.shape[1] * self.size))

    def declaration(self) -> dict[str, Any]:
        return {"function": [*map(list, self.steps)], "results": self.results, "bits": self.bits}


def _evaluate(
    steps: Sequence[Sequence[Any]], results: Sequence[Any], code: Word, constant: Callable[[int], Word]
) -> list[Word]:
    known = {_CODE: code}

    def value(term: Any) -> Word:
        if isinstance(term, str) and term not in known:
            raise FormatError(f'a function uses {term!r:.40}. Name "code" or an earlier step, such as "$0".')
        return known[term] if isinstance(term, str) else constant(term)

    for number, (left, symbol, right) in enumerate(steps):
        known[f"${number}"] = _OPERATORS[symbol](value(left), value(right))
    return [*map(value, results)]


def _term(value: object) -> Term:
    if isinstance(value, _Traced):
        return value.term
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise FormatError(f"a format's function uses {value!r:.40}. {_ALLOWED} A scale makes the result real.")
    return int(value) % (1 << 32)


def _recording(symbol: str, is_reflected: bool = False) -> Callable[["_Traced", object], "_Traced"]:
    def record(self: "_Traced", other: object) -> "_Traced":
        left, right = map(_term, (other, self) if is_reflected else (self, other))
        if symbol in ("//", "%") and (isinstance(right, str) or right == 0):
            raise FormatError(f"a format's function has {symbol} by a variable or by 0. Divide by other constants.")
        if len(self.steps) == _MOST_STEPS:
            raise FormatError(f"a format's function takes over {_MOST_STEPS} operations. Shorten it.")
        self.steps.append((left, symbol, right))
        return _Traced(f"${len(self.steps) - 1}", self.steps)

    return record


class _Traced:
    """What the function gets in place of a code. Each operator adds to its `steps`."""

    __array_ufunc__ = None  # So that NumPy's integers leave the operator to it.

    def __init__(self, term: Term, steps: list[Step]) -> None:
        self.term, self.steps = term, steps

    __add__, __radd__ = _recording("+"), _recording("+", True)
    __sub__, __rsub__ = _recording("-"), _recording("-", True)
    __mul__, __rmul__ = _recording("*"), _recording("*", True)
    __floordiv__, __mod__ = _recording("//"), _recording("%")
    __and__, __rand__ = _recording("&"), _recording("&", True)
    __or__, __ror__ = _recording("|"), _recording("|", True)
    __xor__, __rxor__ = _recording("^"), _recording("^", True)
    __lshift__, __rlshift__ = _recording("<<"), _recording("<<", True)
    __rshift__, __rrshift__ = _recording(">>"), _recording(">>", True)

    def __neg__(self) -> "_Traced":
        return 0 - self

    def __invert__(self) -> "_Traced":
        return self ^ -1

    def _decide(self, *other: object) -> NoReturn:
        raise FormatError(f"a format's function cannot compare, branch on or index by its code. {_ALLOWED}")

    __bool__ = __index__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _decide
