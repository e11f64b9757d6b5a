"""What a kernel means, slowly and in NumPy. It shares nothing with the simplifier or the emitter.

Every access is checked: one out of bounds, or a read of a local element that was never written, is an error.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np

from bitlathe.errors import InvalidIRError
from bitlathe.formats.codec import Array
from bitlathe.ir import expr as e
from bitlathe.ir import stmt as s
from bitlathe.ir.expr import Buffer, Expr, MathOp, Op
from bitlathe.ir.printer import show

_BINARY: Final[dict[Op, Callable[[Array, Array], Any]]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOOR_DIV: np.floor_divide,
    Op.MOD: np.mod,
    Op.MIN: lambda a, b: np.where(a < b, a, b),
    Op.MAX: lambda a, b: np.where(a > b, a, b),
    Op.NAN_MIN: np.minimum,
    Op.NAN_MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
}
_MATH: Final[dict[MathOp, Callable[..., Any]]] = {
    MathOp.SQRT: np.sqrt,
    MathOp.FMA: lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    MathOp.ROUND: np.rint,
    MathOp.FLOOR: np.floor,
    MathOp.CEIL: np.ceil,
    MathOp.TRUNC: np.trunc,
    MathOp.EXP: np.exp,
    MathOp.FLUSHED_EXP: np.exp,
    MathOp.EXP2: np.exp2,
    MathOp.EXPM1: np.expm1,
    MathOp.LOG: np.log,
    MathOp.LOG2: np.log2,
    MathOp.LOG10: np.log10,
    MathOp.LOG1P: np.log1p,
    MathOp.POW: np.power,
    MathOp.SIN: np.sin,
    MathOp.COS: np.cos,
    MathOp.TAN: np.tan,
    MathOp.ATAN2: np.arctan2,
    MathOp.TANH: np.tanh,
    MathOp.ERF: np.vectorize(math.erf, [np.float32]),
    MathOp.FMOD: np.fmod,
}


def interpret(kernel: s.Kernel, arguments: Mapping[Any, Array | int]) -> None:
    """Run `kernel`, with an array for each buffer, shaped as the buffer is, and a number for each size."""
    with np.errstate(all="ignore"):
        _Machine({parameter: arguments[parameter] for parameter in kernel.parameters}).run(kernel.body)


def evaluate(expr: Expr, arguments: Mapping[Any, Array | int]) -> Array:
    """The lanes of `expr`."""
    with np.errstate(all="ignore"):
        return _Machine(arguments).value(expr)


class _Machine:
    def __init__(self, arguments: Mapping[Any, Array | int]) -> None:
        self.values: dict[Expr | Buffer, Array] = {
            item: np.asarray(value) if isinstance(item, Buffer) else np.array(value, item.dtype.numpy, ndmin=1)
            for item, value in arguments.items()
        }
        self.written: dict[Buffer, Array] = {}
        self.known: dict[Expr, Array] = {}  # Within one statement.

    def run(self, block: s.Block) -> None:
        for stmt in block:
            self.known = {}
            match stmt:
                case s.Let(var, value):
                    self.values[var] = self.value(value)
                case s.Allocate(buffer):
                    lanes = (buffer.dtype.lanes,) if buffer.dtype.lanes > 1 else ()
                    self.values[buffer] = np.zeros(buffer.extents + lanes, buffer.dtype.numpy)
                    self.written[buffer] = np.zeros(buffer.extents, bool)
                case s.Store(place, value, combine):
                    result = self.value(value)
                    self.store(place, result if combine is None else _BINARY[combine](self.value(place), result))
                case s.For(var, extent, _, body):
                    for index in range(self.value(extent).item()):
                        self.values[var] = np.array([index])
                        self.run(body)
                case s.While(condition, body):
                    while self.value(condition).item():
                        self.run(body)
                        self.known = {}
                case s.If(condition, then, otherwise):
                    self.run(then if self.value(condition).item() else otherwise)

    def value(self, expr: Expr) -> Array:
        if expr not in self.known:
            self.known[expr] = self.compute(expr)
        return self.known[expr]

    def compute(self, expr: Expr) -> Any:
        match expr:
            case e.Const(value, dtype):
                return np.array([value]).astype(dtype.numpy)
            case e.Var():
                return self.values[expr]
            case e.Iota(count):
                return np.arange(count)
            case e.Binary(op, a, b):
                return _BINARY[op](self.value(a), self.value(b))
            case e.Math(function, operands):
                return _MATH[function](*map(self.value, operands))
            case e.Select(condition, if_true, if_false):
                return np.where(self.value(condition), self.value(if_true), self.value(if_false))
            case e.Cast(source, to):
                return self.value(source).astype(to.numpy)
            case e.Bitcast(source, to):
                return np.ascontiguousarray(self.value(source)).view(to.numpy)
            case e.Broadcast(source, count):
                return np.repeat(self.value(source), count)
            case e.Pick(sources, positions):
                return np.concatenate([self.value(source) for source in sources]).take(positions)
            case e.Fold(op, source):
                lanes = self.value(source)
                while len(lanes) > 1:
                    lanes = _BINARY[op](*np.split(lanes, 2))
                return lanes
            case e.Load():
                return self.load(expr)
            case e.Lookup(index=index):
                return expr.entries[self.value(index)]
            case e.Call(intrinsic, operands) if intrinsic.meaning is not None:
                parameters, meaning = intrinsic.definition
                return _Machine(dict(zip(parameters, map(self.value, operands), strict=True))).value(meaning)
        raise InvalidIRError(f"{show(expr)} has no meaning outside native code")

    def load(self, place: e.Load) -> Array:
        where, active = self.elements(place)
        if place.buffer in self.written and not self.written[place.buffer][where].all():
            raise InvalidIRError(f"{show(place)} is read before it is written")
        result = np.zeros(place.lanes, place.dtype.numpy)
        result[active] = self.values[place.buffer][where].ravel()
        return result

    def store(self, place: e.Load, value: Array) -> None:
        where, active = self.elements(place)
        lanes = np.broadcast_to(value, place.lanes)[active]
        self.values[place.buffer][where] = lanes if where or place.lanes > 1 else lanes[0]
        if place.buffer in self.written:
            self.written[place.buffer][where] = True

    def elements(self, place: e.Load) -> tuple[tuple[Array, ...], Any]:
        """NumPy's index of the elements that an access touches, and of the lanes that touch them."""
        active = slice(None) if place.mask is None else np.broadcast_to(self.value(place.mask), place.lanes)
        count = place.lanes // place.buffer.dtype.lanes
        where = tuple(np.broadcast_to(self.value(index), count)[active] for index in place.indices)
        for index, extent in zip(where, self.values[place.buffer].shape, strict=False):
            if index.size and (index.min() < 0 or index.max() >= extent):
                raise InvalidIRError(f"{show(place)} is out of bounds: {index.tolist()} in an extent of {extent}")
        return where, active
