"""Cases whose outputs are gradients. Their derivation is checked by central differences, all in f64."""

import math

import numpy as np

from bitlathe.graph.gradients import add_gradients
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.ir import expr as e
from bitlathe.ir.derivatives import NoGradient
from bitlathe.ir.stmt import For, Store
from bitlathe.ir.walk import walk
from tests.fuzzing.oracle import Bounded, Bounding, InOrder, expected

_STEP = 1e-7


def differentiate(c, y):
    """By all the inputs that are floats, unless the graph has no gradient."""
    read = {buffer for operation in c.graph.operations for buffer in operation.reads}
    inputs = [x for x, how in c.inputs.items() if x in read and x.dtype.is_float and not (x.format or how.is_constant)]
    if not (inputs and y.dtype.is_float):
        return
    forward, temporaries, slopes = (
        [*c.graph.operations],
        {*c.graph.temporaries},
        c.input(y.shape, may_be_constant=False),
    )
    try:
        gradients = add_gradients(c.graph, [(y, slopes)], inputs, {})
    except NoGradient:
        c.graph.operations, c.graph.temporaries = forward, temporaries
        return
    for call in (each for each in c.graph.operations if isinstance(each, KernelCall)):
        loops, (store,) = ([node for node in walk(*call.body) if isinstance(node, kind)] for kind in (For, Store))
        axes, shape = tuple(loop.var for loop in loops), tuple(loop.extent for loop in loops)
        c.meanings[id(call)] = [InOrder(axes, shape, store.place, store.value, store.combine)]
    c.steps.append("gradient")
    c.results += gradients
    c.derived = forward, y, slopes, dict(zip(inputs, gradients, strict=True))


class _InDoubles(Bounding):
    """Nothing is rounded, so a step far below the precision of f32 shows."""

    is_wide = True

    def compute(self, expr):
        match expr:
            case e.Const(value, dtype) if dtype.is_float:
                return np.array([float(value)])
            case e.Load() if expr.dtype.is_float:
                return self.load(expr).astype(float)
            case e.Cast(source, to) if to.is_float:
                return self.value(source).astype(float)
            case e.Bitcast(e.Binary(e.Op.AND, e.Bitcast(x), e.Const())):
                return np.abs(self.value(x))
            case e.Math(e.MathOp.ERF, (x,)):
                return np.vectorize(math.erf, [float])(self.value(x))
        return super().compute(expr)

    def error(self, expr):
        return np.zeros(1)


def derivation_error(c, given, sizes, numbers):
    """Along a random direction, as a share of the terms' sizes. NaN where there is a kink or a pole."""
    forward, y, slopes, gradients = c.derived
    point = {b: Bounded.exact(x.values.astype(float) if b.dtype.is_float else x.values) for b, x in given.items()}
    point |= {x: Bounded.exact(numbers.standard_normal(point[x].values.shape) * c.inputs[x].scale) for x in gradients}
    direction = {x: numbers.standard_normal(point[x].values.shape) for x in gradients}

    seed = point[slopes].values if slopes in point else 1  # No gradient may need it.

    def moved(step):
        shifted = {x: Bounded.exact(point[x].values + step * direction[x]) for x in gradients}
        return expected(forward, point | shifted, sizes, machine=_InDoubles)[y].values * seed

    with np.errstate(all="ignore"):
        low, middle, high = map(moved, (-_STEP, 0, _STEP))
        found = expected(c.definitions, point, sizes, machine=_InDoubles)
        terms = np.concatenate([(found[gradient].values * direction[x]).ravel() for x, gradient in gradients.items()])
        scale = np.abs(terms).sum() + np.abs(middle).sum() * 1e-3 + 1e-3
        is_smooth = np.abs(high + low - 2 * middle).sum() / _STEP < 1e-5 * scale
        return abs((high - low).sum() / (2 * _STEP) - terms.sum()) / scale if is_smooth else np.nan
