"""Dense attention as a graph, and what PyTorch makes of it."""

import math
from dataclasses import replace

import numpy as np
import torch

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.attention import dense_attention
from bitlathe.ir.builder import array
from bitlathe.ir.expr import lift
from bitlathe.ir.types import bf16, boolean, f16, f32
from tests.support.arrays import guarded, normal
from tests.support.kernels import run_graph

sdpa = torch.nn.functional.scaled_dot_product_attention


def declared(values, shape=None, order=None):
    """A buffer, and its array, whose axes lie in memory in some order."""
    dtype = next(t for t in (f32, f16, bf16, boolean) if t.numpy == values.dtype)
    buffer = array("x", dtype, *(shape or values.shape))
    if order is None:
        return buffer, values
    values = guarded(values.transpose(order)).transpose(np.argsort(order))
    return replace(buffer, strides=tuple(lift(step // values.itemsize) for step in values.strides)), values


def exact(values):
    return torch.tensor(values if values.dtype == bool else values.astype(np.float64))


def operands(batch=1, key_heads=2, group=2, tokens=9, positions=70, size=16, value_size=16):
    shapes = (key_heads * group, tokens, size), (key_heads, positions, size), (key_heads, positions, value_size)
    return [normal(batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def attention_of(q, k, v, bias=None, is_causal=False, lengths=None, orders=(None,) * 3):
    tokens, positions = lengths or (q.shape[2], k.shape[2])
    shapes = [(*x.shape[:2], length, x.shape[3]) for x, length in ((q, tokens), (k, positions), (v, positions))]
    g, inputs = Graph(), dict(map(declared, (q, k, v), shapes, orders))
    buffers, mask = list(inputs), None
    if bias is not None:
        ends = (1 if own == 1 else length for own, length in zip(bias.shape[-2:], (tokens, positions), strict=True))
        mask, _ = declared(bias, (*bias.shape[:-2], *ends))
        inputs[mask] = bias
    return g, inputs, g.output(dense_attention(g, *buffers, None, mask, is_causal))


def expected(q, k, v, bias=None, is_causal=False):
    mask = None if bias is None else exact(bias)
    if mask is not None and is_causal:
        hidden, is_causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1), False
        mask = torch.where(hidden, False if bias.dtype == bool else -math.inf, mask)
    return sdpa(*map(exact, (q, k, v)), mask, is_causal=is_causal, enable_gqa=True).numpy()


def attend(*arguments, target=None, **options):
    g, inputs, y = attention_of(*arguments, **options)
    return run_graph(g, inputs, target)[y]
