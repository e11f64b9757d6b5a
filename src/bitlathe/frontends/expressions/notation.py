"""Index expressions as text, such as `C[i,j] += A[i,k] * B[k,j]`. Errors point at their place in the text.

program   = statement {";" statement}
statement = reference ("=" | "+=" | "max=") value
value     = numbers, references and calls, joined by + - * / and parentheses
reference = name "[" subscripts "]", each a sum of whole multiples of loops and a whole number
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias, TypeVar

from bitlathe.errors import ExpressionError
from bitlathe.graph.ops.einsum import Subscript

T = TypeVar("T")

MOST_LOOPS: Final = 12
MOST_REFERENCES: Final = 10
MOST_STATEMENTS: Final = 32
MOST_CHARACTERS: Final = 4000
FUNCTIONS: Final = {"exp": 1, "sqrt": 1, "relu": 1, "silu": 1, "gelu": 1, "tanh": 1, "max": 2, "min": 2}
_MOST_OPERATORS: Final = 64  # In one statement. The passes over an expression recurse.
_LARGEST_WEIGHT: Final = 1 << 20
_NUMBER: Final = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN: Final = re.compile(rf"\+=|max=|\*\*|//|{_NUMBER}|[^\W\d]\w*|\S")
_AFFINE: Final = "A subscript is a sum of whole multiples of loops, such as 2*x + r - 1."


@dataclass(frozen=True, slots=True)
class Reference:
    array: str
    subscripts: tuple[Subscript, ...]
    position: int  # In the text.

    @property
    def loops(self) -> list[str]:
        return [*dict.fromkeys(loop for subscript in self.subscripts for loop in subscript.weights)]


@dataclass(frozen=True, slots=True)
class Apply:
    function: str  # One of `FUNCTIONS`, or an operator.
    operands: tuple["Term", ...]


Term: TypeAlias = Reference | Apply | float


@dataclass(frozen=True, slots=True)
class Statement:
    output: Reference
    operator: str
    value: Term
    text: str

    @property
    def inputs(self) -> list[Reference]:
        return [*_references(self.value)]

    @property
    def loops(self) -> list[str]:
        return [*dict.fromkeys(loop for reference in (self.output, *self.inputs) for loop in reference.loops)]


def parse(text: str) -> tuple[Statement, ...]:
    if len(text) > MOST_CHARACTERS:
        raise ExpressionError(f"the expression has {len(text):,} characters. The limit is {MOST_CHARACTERS:,}.")
    return _Parser(text).program()


def parse_subscript(text: str, start: int, end: int) -> Subscript:
    """The subscript in `text[start:end]`, where each letter is a loop."""
    parser = _Parser(text, re.compile(r"[0-9]+|\S").finditer(text, start, end))
    subscript = parser.subscript()
    parser.expect("", "the end of the subscript")
    return subscript


def pointing(text: str, position: int, message: str) -> ExpressionError:
    """An error that shows its place, with at most a line's worth of the text around it."""
    start = max(position - 60, 0)
    shown = "".join(c if c.isprintable() else " " for c in text[start : position + 40])
    return ExpressionError(f"{message}\n  {shown}\n  {' ' * (position - start)}^")


def _references(term: Term) -> Iterator[Reference]:
    if isinstance(term, Reference):
        yield term
    elif isinstance(term, Apply):
        for operand in term.operands:
            yield from _references(operand)


class _Token(NamedTuple):
    text: str  # Empty at the end.
    position: int


class _Parser:
    def __init__(self, text: str, matches: Iterator[re.Match[str]] | None = None) -> None:
        self.text, self.operators = text, 0
        tokens = [_Token(match[0], match.start()) for match in matches or _TOKEN.finditer(text)]
        self.pending = [_Token("", tokens[-1].position + len(tokens[-1].text) if tokens else 0), *reversed(tokens)]

    @property
    def next(self) -> _Token:
        return self.pending[-1]

    def take(self, *wanted: str) -> str | None:
        return self.pending.pop().text if self.next.text in wanted else None

    def expect(self, wanted: str, description: str) -> None:
        if self.take(wanted) is None:
            raise self.unexpected(description)

    def unexpected(self, description: str) -> ExpressionError:
        found = f"found {self.next.text!r:.40}" if self.next.text else "the expression ends"
        return self.error(self.next.position, f"expected {description}, but {found}.")

    def error(self, position: int, message: str) -> ExpressionError:
        return pointing(self.text, position, message)

    def count_operator(self) -> None:
        self.operators += 1
        if self.operators > _MOST_OPERATORS:
            raise self.error(self.next.position, f"a statement may have {_MOST_OPERATORS} operators. Split it in two.")

    def listed(self, item: Callable[[], T], closer: str) -> tuple[T, ...]:
        items = [] if self.next.text == closer else [item()]
        while self.take(","):
            items.append(item())
        self.expect(closer, f"',' or '{closer}'")
        return tuple(items)

    def program(self) -> tuple[Statement, ...]:
        statements = [self.statement()]
        while self.take(";") and self.next.text:
            if len(statements) == MOST_STATEMENTS:
                raise self.error(
                    self.next.position, f"the limit is {MOST_STATEMENTS} statements. Explain them in parts."
                )
            statements.append(self.statement())
        self.expect("", "an operator, or ';' before another statement")
        self.check_arrays(statements)
        return tuple(statements)

    def statement(self) -> Statement:
        self.operators, output = 0, self.reference("an array to write, as in C[i,j] += A[i,k] * B[k,j]")
        if not (operator := self.take("=", "+=", "max=")):
            raise self.unexpected("'+=', 'max=' or '='")
        statement = Statement(output, operator, self.value(), self.text[output.position : self.next.position].strip())
        references, loops = [output, *statement.inputs], statement.loops
        if len(references) > MOST_REFERENCES:
            raise self.error(
                references[MOST_REFERENCES].position,
                f"this statement has {len(references)} arrays, and the limit is {MOST_REFERENCES}. Split it in two.",
            )
        if len(loops) > MOST_LOOPS:
            raise self.error(
                next(reference for reference in references if loops[MOST_LOOPS] in reference.loops).position,
                f"this statement has {len(loops)} loops, and the limit is {MOST_LOOPS}. Merge those that go together.",
            )
        if not loops:
            raise self.error(output.position, "this statement has no loops. Index an array by one, as in y[i] = x[i].")
        if operator == "=" and (summed := [loop for loop in loops if loop not in output.loops]):
            raise self.error(output.position, f"{output.array} is not indexed by {summed[0]}. Use '+=' to sum over it.")
        return statement

    def check_arrays(self, statements: list[Statement]) -> None:
        """Each array has one rank, and is not written after it is used. So iterations may run in any order."""
        ranks: dict[str, int] = {}
        for statement in statements:
            for reference in (*statement.inputs, statement.output):
                array, rank = reference.array, len(reference.subscripts)
                if reference is statement.output and array in ranks:
                    message = (
                        f"{array} is written after it is used, so the iterations have an order. Write a new array."
                    )
                    raise self.error(reference.position, message)
                if ranks.setdefault(array, rank) != rank:
                    message = f"{array} has {rank} subscripts here, but {ranks[array]} before. Give it the same number."
                    raise self.error(reference.position, message)

    def reference(self, description: str) -> Reference:
        if not self.next.text.isidentifier():
            raise self.unexpected(description)
        name = self.pending.pop()
        subscripts = self.listed(self.subscript, "]") if self.take("[") else ()
        if len(subscripts) > MOST_LOOPS:
            raise self.error(name.position, f"{name.text} has {len(subscripts)} subscripts. The limit is {MOST_LOOPS}.")
        return Reference(name.text, subscripts, name.position)

    def value(self) -> Term:
        return self.chain(("+", "-"), lambda: self.chain(("*", "/"), self.factor))

    def chain(self, operators: tuple[str, ...], operand: Callable[[], Term]) -> Term:
        term = operand()
        while operator := self.take(*operators):
            self.count_operator()
            term = Apply(operator, (term, operand()))
        return term

    def factor(self) -> Term:
        token = self.next
        if re.fullmatch(_NUMBER, token.text):
            return float(self.pending.pop().text)
        if self.take("-"):
            self.count_operator()
            return Apply("*", (-1.0, self.factor()))
        if self.take("("):
            self.count_operator()
            term = self.value()
            self.expect(")", "an operator or ')'")
            return term
        if token.text.isidentifier() and self.pending[-2].text == "(":
            return self.call()
        return self.reference("an array or a number")

    def call(self) -> Term:
        name, _ = self.pending.pop(), self.pending.pop()
        if name.text not in FUNCTIONS:
            known = ", ".join(FUNCTIONS)
            raise self.error(name.position, f"unknown function {name.text}. Index an array with [ ], or use {known}.")
        self.count_operator()
        operands = self.listed(self.value, ")")
        if len(operands) != FUNCTIONS[name.text]:
            raise self.error(name.position, f"{name.text} takes {FUNCTIONS[name.text]} operands, not {len(operands)}.")
        return Apply(name.text, operands)

    def subscript(self) -> Subscript:
        start, total = self.next.position, self.multiple()
        while operator := self.take("+", "-"):
            total = total.plus(self.multiple(), 1 if operator == "+" else -1)
        if any(abs(number) > _LARGEST_WEIGHT for number in (*total.weights.values(), total.offset)):
            raise self.error(start, f"a number in this subscript passes the limit of {_LARGEST_WEIGHT:,}.")
        return total

    def multiple(self) -> Subscript:
        start, total = self.next.position, self.atom()
        while self.take("*") or (not total.weights and self.next.text.isidentifier()):  # As in 2x.
            factor = self.atom()
            if total.weights and factor.weights:
                raise self.error(start, f"this subscript is not affine: it multiplies two loops. {_AFFINE}")
            constant, scaled = (factor, total) if total.weights else (total, factor)
            total = Subscript({}).plus(scaled, constant.offset)
        if self.next.text in ("/", "//", "%", "**", "^", "[", "("):
            cause = "it looks up an array or a function" if self.next.text in "[(" else f"it uses {self.next.text}"
            raise self.error(self.next.position, f"this subscript is not affine: {cause}. {_AFFINE}")
        return total

    def atom(self) -> Subscript:
        token = self.next
        if opener := self.take("-", "("):
            self.count_operator()
            if opener == "-":
                return Subscript({}).plus(self.atom(), -1)
            inner = self.subscript()
            self.expect(")", "')'")
            return inner
        if token.text.isidentifier():
            return Subscript({self.pending.pop().text: 1})
        if re.fullmatch("[0-9]+", token.text):
            return Subscript({}, int(self.pending.pop().text))
        if re.fullmatch(_NUMBER, token.text):
            raise self.error(token.position, f"this subscript is not affine: {token.text} is not whole. {_AFFINE}")
        raise self.unexpected("a loop or a whole number")
