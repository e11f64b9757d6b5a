"""Products with a packed weight, against the reference decoder."""

import math

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.cpu.activations import derive_layout
from bitlathe.formats.codec import decode, spread
from bitlathe.formats.elements import code_values
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.packer import pack
from tests.support.arrays import guarded, normal
from tests.support.lowering import packing_of


def packed(encoded, packing):
    planes = tuple(guarded(np.zeros(plane.shape, plane.dtype.numpy)) for plane in packing.planes)
    step = math.lcm(encoded.format.rows_together(encoded.shape), *(plane.covers[0] for plane in packing.planes))
    for start in range(0, encoded.shape[0], step):
        pack(planes, encoded.rows(start, start + step), packing, start)
    return planes


def compiled(g, weights, target):
    """The program, with each weight's planes bound."""
    result = compile_graph(g, "test", target)
    for buffer, encoded in weights.items():
        decoder = result.weights[buffer]
        result.program.bind(dict(zip(decoder.planes, packed(encoded, decoder.packing), strict=True)))
    return result.program


def multiplier(encoded, format, target, rows=None):
    """For any number of rows, unless that is given. One number compiles several times faster."""
    g, (n, k) = Graph(), encoded.shape
    x, w = array("x", f32, Size("rows") if rows is None else rows, k), nn.weight("w", (n, k), encoded.format)
    y = g.output(nn.linear(g, nn.convert(g, x, format), w))
    program = compiled(g, {w: encoded}, target)

    def multiply(values):
        result = guarded(np.full((len(values), n), np.nan, np.float32))
        program({x: guarded(values), y: result}, 2)
        return result

    return multiply


def check_product(encoded, format, target, rows=(1, 3, 40)):
    """To within rounding, of terms as large as the codes and the offsets that they are summed from."""
    multiply, exact = multiplier(encoded, format, target), decode(encoded).astype(float)
    sizes, packing = np.abs(exact), packing_of(encoded.shape, encoded.format, target)
    if encoded.scale:
        extreme = np.abs(np.nan_to_num(code_values(encoded.format.element), posinf=0, neginf=0)).max()
        peaks = np.abs(spread(decode(encoded.scale), encoded.format, encoded.shape)).astype(float) * extreme
        sizes += 2 * peaks * bool(encoded.zero or encoded.minimum)
        if derive_layout(packing, format, target).instruction.is_integer and not packing.recipe.grid.exact:
            sizes += peaks / 254 / 3e-6  # The table is rounded to int8.
    for m in rows:
        x = normal(m, encoded.shape[1], seed=m)
        rounded = decode(encode(x, format, "nearest")).astype(float)
        assert (np.abs(multiply(x) - rounded @ exact.T) <= 3e-6 * (np.abs(rounded) @ sizes.T)).all()
