"""The groups of a linear layer or an einsum, with their arrays."""

from dataclasses import dataclass

import numpy as np

from bitlathe.backends.cpu.encode import EncodeKernel
from bitlathe.backends.cpu.gemm.template import Gemm
from bitlathe.backends.registry import backend_for
from bitlathe.formats.codec import Encoded, decode
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.frontends.einsum_graph import einsum_graph, signature
from bitlathe.frontends.subscripts import parse_equation
from bitlathe.graph.fusion.grouping import form_groups
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.inline import inline
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Size
from bitlathe.ir.types import f32
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.packer import pack
from tests.support.arrays import normal


@dataclass
class Case:
    encode: object
    contraction: object
    arrays: dict
    y: Buffer
    inputs: np.ndarray  # As rounded.
    weight: Encoded

    @property
    def expected(self):
        return self.inputs @ decode(self.weight).T


def contraction_case(m, n, k, weights, activations, target):
    g, rows, values = Graph(), Size("rows"), normal(m, k, seed=1)
    x, w = array("x", f32, rows, k), nn.weight("w", (n, k), weight_format(weights))
    y = g.output(nn.linear(g, nn.convert(g, x, activation_format(activations)), w))
    first, second = form_groups(g, backend_for(target)).groups
    arrays = {rows: m, x: values, y: np.full((m, n), np.nan, np.float32)}
    arrays |= {plane: np.zeros(plane.extents, plane.dtype.numpy) for plane in second.w.decoder.planes}
    arrays |= {p: np.zeros((m, *(e.value for e in p.shape[1:])), p.dtype.numpy) for p in first.output.planes}
    weight = encode(normal(n, k), w.format)
    pack(tuple(map(arrays.get, second.w.decoder.planes)), weight, second.w.decoder.packing)
    return Case(
        EncodeKernel(first), Gemm(second), arrays, y, decode(encode(values, activation_format(activations))), weight
    )


def einsum_contraction(subscripts, operands, cpu):
    equation = parse_equation(subscripts, [x.shape for x in operands])
    g, inputs, output = einsum_graph(equation, tuple(map(signature, operands)))
    (contraction,) = form_groups(inline(g), backend_for(cpu)).groups
    arrays = {**dict(zip(inputs, operands, strict=True)), output: np.full(output.extents, np.nan, np.float32)}
    return Gemm(contraction), arrays, output
