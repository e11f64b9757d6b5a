"""The reference interpreter of kernels, in NumPy. It shares nothing with the simplifier or the emitter.

Every access is checked. One out of bounds is an error, as is the use of a local element that was never written, and a
race between the programs or the threads of a user's kernel.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np

from bitlathe.errors import InvalidIRError, KernelError
from bitlathe.formats.codec import Array
from bitlathe.ir import expr as e
from bitlathe.ir import stmt as s
from bitlathe.ir.expr import Buffer, Expr, MathOp, Op
from bitlathe.ir.printer import show
from bitlathe.ir.races import Races
from bitlathe.ir.reductions import identity
from bitlathe.ir.walk import walk

BINARY: Final[dict[Op, Callable[[Array, Array], Any]]] = {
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
MATH: Final[dict[MathOp, Callable[..., Any]]] = {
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
        Machine({parameter: arguments[parameter] for parameter in kernel.parameters}).run(kernel.body)


def evaluate(expr: Expr, arguments: Mapping[Any, Array | int]) -> Array:
    """The value of each lane of `expr`."""
    with np.errstate(all="ignore"):
        return Machine(arguments).value(expr)


class Machine:
    def __init__(self, arguments: Mapping[Any, Array | int]) -> None:
        self.values: dict[Expr | Buffer, Array] = {
            item: np.asarray(value) if isinstance(item, Buffer) else np.array(value, item.dtype.numpy, ndmin=1)
            for item, value in arguments.items()
        }
        self.written: dict[Buffer, Array] = {}
        self.known: dict[Expr, Array] = {}  # Within one statement.
        self.races: list[Races] = []  # Of each enclosing loop whose iterations run side by side.

    def run(self, block: s.Block) -> None:
        for stmt in block:
            self.known = {}
            try:
                self.execute(stmt)
            except InvalidIRError as error:
                if stmt.source is None:
                    raise
                raise KernelError(f"{error}.", stmt.source) from None

    def execute(self, stmt: s.Stmt) -> None:
        match stmt:
            case s.Let(var, value):
                self.values[var] = self.value(value)
            case s.Allocate(buffer):
                shape = tuple(self.value(extent).item() for extent in buffer.shape)
                lanes = (buffer.dtype.lanes,) if buffer.dtype.lanes > 1 else ()
                self.values[buffer] = np.zeros(shape + lanes, buffer.dtype.numpy)
                self.written[buffer] = np.zeros(shape, bool)
            case s.Store(place, e.Load(buffer) as origin, None) if {place.buffer, buffer} <= self.written.keys():
                self.store(place, self.load(origin, is_used=False), self.defined(origin))  # A copy is not yet a use.
            case s.Store(place, e.Call(e.Atomic() as atomic, (e.Address(element), *operands))):
                watching, self.races = self.races, []  # Others may update it too.
                old = self.value(element)
                self.store(element, self.value(atomic.update(element, *operands)))
                self.races = watching
                self.store(place, old)
            case s.Store(place, value, combine):
                result = self.value(value)
                self.store(place, result if combine is None else BINARY[combine](self.value(place), result))
            case s.Print(template, values, shapes):
                arrays = (np.resize(self.value(value), shape)[()] for value, shape in zip(values, shapes, strict=True))
                print(template.format(*arrays))
            case s.For(kind=s.LoopKind.BLOCK) if not _is_ragged(stmt):
                self.block_loop(stmt)
            case s.For():
                self.loop(stmt)
            case s.While(condition, body):
                while self.value(condition).item():
                    self.run(body)
                    self.known = {}
            case s.If(condition, then, otherwise):
                self.run(then if self.value(condition).item() else otherwise)

    def loop(self, loop: s.For) -> None:
        extent = self.value(loop.extent).item()
        watched = [Races(loop)] if loop.source and loop.kind in (s.LoopKind.PARALLEL, s.LoopKind.THREADS) else []
        enclosing, self.races = self.races, self.races + watched
        for index in range(extent):
            self.values[loop.var] = np.array([index])
            for races in watched:
                races.iteration = index
            self.run(loop.body)
        self.races = enclosing

    def block_loop(self, outermost: s.For) -> None:
        """Run a nest of block loops, with all its points at once as lanes."""
        loops = [node for node in walk(outermost) if isinstance(node, s.For)]
        points = np.indices([self.value(loop.extent).item() for loop in loops]).reshape(len(loops), -1)
        self.values.update(zip((loop.var for loop in loops), points, strict=True))
        self.run(loops[-1].body if points.size else ())

    def reduced(self, reduction: e.Reduce) -> Any:
        total = self.value(identity(reduction.op, reduction.dtype))
        outside = self.known
        for index in range(self.value(reduction.extent).item()):
            self.values[reduction.axis], self.known = np.array([index]), {}
            total = BINARY[reduction.op](total, self.value(reduction.body))
        self.known = outside
        return total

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
                return BINARY[op](self.value(a), self.value(b))
            case e.Math(function, operands):
                return MATH[function](*map(self.value, operands))
            case e.Select(condition, if_true, if_false):
                return np.where(self.value(condition), self.value(if_true), self.value(if_false))
            case e.Cast(source, to) if source.dtype.is_float and to.is_integer and to.bits < 32:
                return self.value(source).astype(np.int32).astype(to.numpy)  # ml_dtypes would saturate, and not wrap.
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
                    lanes = BINARY[op](*np.split(lanes, 2))
                return lanes
            case e.Load():
                return self.load(expr)
            case e.Reduce():
                return self.reduced(expr)
            case e.Lookup(index=index):
                return expr.entries[self.value(index)]
            case e.Call(intrinsic, operands) if intrinsic.meaning is not None:
                parameters, meaning = intrinsic.definition
                return Machine(dict(zip(parameters, map(self.value, operands), strict=True))).value(meaning)
        raise InvalidIRError(f"{show(expr)} has no meaning outside native code")

    def load(self, place: e.Load, is_used: bool = True) -> Array:
        where, active = self.elements(place, is_write=False)
        if is_used and place.buffer in self.written and not self.written[place.buffer][where].all():
            raise InvalidIRError(f"{show(place)} is read before it is written")
        result = np.zeros((len(active), place.buffer.dtype.lanes), place.dtype.numpy)
        result[active] = self.values[place.buffer][where].reshape(-1, result.shape[1])
        return result.ravel()

    def defined(self, place: e.Load) -> Array:
        where, active = self.elements(place, is_write=False)
        result = np.ones(len(active), bool)
        result[active] = self.written[place.buffer][where]
        return result

    def store(self, place: e.Load, value: Array, defined: Any = True) -> None:
        where, active = self.elements(place, is_write=True)
        if not active.any():
            return
        elements = np.empty(len(active) * place.buffer.dtype.lanes, value.dtype)
        elements[:] = value
        elements = elements.reshape(len(active), -1)[active]
        array = self.values[place.buffer]
        array[where] = elements.reshape(array[where].shape)
        if place.buffer in self.written:
            is_whole = place.buffer.dtype.lanes > 1 or not where
            self.written[place.buffer][where] = (
                np.all(defined) if is_whole or np.size(defined) == 1 else defined[active]
            )

    def elements(self, place: e.Load, is_write: bool) -> tuple[tuple[Array, ...], Array]:
        """NumPy's index of the elements that an access touches, and which of its lanes touch any."""
        mask = np.ones(1, bool) if place.mask is None else self.value(place.mask)
        parts = [mask, *map(self.value, place.indices)]
        active, *indices = parts if len(set(map(len, parts))) == 1 else np.broadcast_arrays(*parts)
        where, shape = tuple(index[active] for index in indices), self.values[place.buffer].shape
        for index, extent in zip(where, shape, strict=False):
            if len(outside := index[index.astype(np.uint64) >= extent]):
                raise InvalidIRError(f"{show(place)} is out of bounds: index {outside[0]} in an extent of {extent}")
        for races in self.races if self.races and active.any() else ():
            races.record(place, shape, where, is_write)
        return where, active


def _is_ragged(loop: s.For) -> bool:
    """Whether the length of a reduction may differ among the points of a block loop."""
    extents = (node.extent for node in walk(loop) if isinstance(node, e.Reduce))
    return any(isinstance(node, e.Var | e.Load) and not isinstance(node, e.Size) for node in walk(*extents))
