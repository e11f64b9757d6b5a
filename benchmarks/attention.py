"""Attention beside PyTorch's scaled_dot_product_attention, in f32, with the strides that a transformer gives it."""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from method import Rate, in_turn, rate_of

from bitlathe.backends.compiled import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.attention import dense_attention
from bitlathe.ir.builder import array
from bitlathe.ir.expr import lift
from bitlathe.ir.types import f32
from bitlathe.targets.host import host

# The heads, the key heads, the tokens, the positions, and whether it is causal. A head has 64 elements.
SHAPES = {
    "bert": (12, 12, 128, 128, False),
    "vit": (12, 12, 197, 197, False),
    "gpt2-prompt": (12, 12, 1024, 1024, True),
    "gpt2-decode": (12, 12, 1, 1024, False),
    "grouped-decode": (32, 8, 1, 8192, False),
}
SIZE = 64


def sides(heads: int, key_heads: int, tokens: int, positions: int, is_causal: bool, threads: int) -> dict[str, Rate]:
    def projected(count: int, length: int) -> torch.Tensor:
        """A cache has its heads apart, and a prompt's projection has them side by side."""
        if tokens == 1:
            return torch.randn(1, count, length, SIZE)
        return torch.randn(1, length, count, SIZE).transpose(1, 2)

    tensors = projected(heads, tokens), projected(key_heads, positions), projected(key_heads, positions)
    q, k, v = (replace(array("x", f32, *t.shape), strides=tuple(map(lift, t.stride()))) for t in tensors)
    g = Graph()
    y = g.output(dense_attention(g, q, k, v, None, None, is_causal))
    arrays = {buffer: t.numpy() for buffer, t in zip((q, k, v, y), (*tensors, torch.empty(y.extents)), strict=True)}
    program = compile_graph(g, "attention", host()).program
    program.bind(arrays)
    ours = partial(program, {}, threads)
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, *tensors, is_causal=is_causal, enable_gqa=True)
    ours()
    np.testing.assert_allclose(arrays[y], theirs(), atol=1e-5)
    work = 4 * heads * SIZE * tokens * ((positions + 1) / 2 if is_causal else positions)
    return {"Bitlathe": rate_of(ours, work, 0.2), "PyTorch": rate_of(theirs, work, 0.2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for name in arguments.shapes:
        rates = in_turn(sides(*SHAPES[name], arguments.threads), arguments.rounds)
        print(f"{name}: " + ", ".join(f"{side} {rate:.0f} GFLOP/s" for side, rate in rates.items()))


if __name__ == "__main__":
    main()
