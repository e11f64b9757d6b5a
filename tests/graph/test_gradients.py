"""Derived gradients, where no front end's own checks stand in the way."""

import numpy as np

from bitlathe.graph.gradients import add_gradients
from bitlathe.graph.graph import Graph
from bitlathe.ir.builder import array
from bitlathe.ir.types import f32
from tests.fuzzing.oracle import Bounded, expected


def test_the_gradient_of_an_empty_slice_reads_nothing():
    g, x, slopes = Graph(), array("x", f32, 2), array("slopes", f32, 0)
    (gradient,) = add_gradients(g, [(g.compute("cut", [0], lambda i: x[1 + 2 * i]), slopes)], [x], {})
    given = {buffer: Bounded.exact(np.ones(buffer.extents, np.float32)) for buffer in (x, slopes)}
    assert expected(g.operations, given, {})[gradient].values.tolist() == [0, 0]
