"""Random loop nests, and random scheduling steps for them."""

import random
from itertools import pairwise

import numpy as np

from bitlathe.ir.builder import array, counter
from bitlathe.ir.expr import Memory, Op, lift
from bitlathe.ir.stmt import Allocate, For, If, Kernel, LoopKind, Store
from bitlathe.ir.types import i32
from bitlathe.ir.walk import allocated, loads, walk

SIDE = 8
A, B, C = (array(name, i32, SIDE, SIDE) for name in "abc")  # Integers wrap, so no order of a sum changes it.
V = array("v", i32, SIDE)
BUFFERS = (A, B, C, V)


def random_nest(rng: random.Random) -> Kernel:
    """Stencils, updates in place, reductions, branches, temporaries and triangles. Every access is in bounds."""
    names = (f"{letter}{n or ''}" for n in range(9) for letter in "ijklmn")
    hot = rng.choice(BUFFERS[:3])  # Most statements touch this one, so that they depend on each other.

    def index(loops):
        var = rng.choice(loops)
        kind = rng.random()
        return (
            var + 2
            if kind < 0.55
            else var + rng.randint(0, 4)
            if kind < 0.85
            else rng.choice([lift(3), 5 - var, var + rng.choice(loops)])
        )

    def element(loops, buffer=None):
        buffer = buffer or rng.choice([hot, *BUFFERS])
        if len(loops) >= len(buffer.shape) and rng.random() < 0.6:
            return buffer[tuple(var + rng.choice([2, 2, 2, 1, 3]) for var in loops[-len(buffer.shape) :])]
        return buffer[tuple(index(loops) for _ in buffer.shape)]

    def store(loops, extra=None):
        value = element(loops) * 3 + (element(loops) if extra is None else extra)
        return Store(element(loops, rng.choice([hot, hot, B, C, V])), value, rng.choice([None, None, Op.ADD, Op.MAX]))

    def statements(loops):
        kind = rng.random()
        if kind < 0.15:
            local = array(f"t{next(names)}", i32, memory=Memory.REGISTER)
            changed = (If(element(loops) > 0, (Store(local[()], element(loops), rng.choice([None, Op.ADD])),)),)
            return (
                Allocate(local),
                Store(local[()], element(loops)),
                *changed * rng.randint(0, 1),
                store(loops, local[()]),
            )
        if kind < 0.3:
            condition = rng.choice([element(loops) > 0, rng.choice(loops) < 3, (rng.choice(loops) % 2).equals(0)])
            return (
                If(
                    condition,
                    tuple(store(loops) for _ in range(rng.randint(1, 2))),
                    (store(loops),) * rng.randint(0, 1),
                ),
            )
        return (store(loops),)

    def loop(loops, depth):
        extent = loops[-1] + 1 if loops and rng.random() < 0.08 else lift(rng.choice([2, 3, 3, 4, 4]))
        inner = [*loops, counter(next(names), extent)]
        parts = range(rng.choice([1, 1, 1, 2] if depth else [1, 1, 2, 3]))
        body = tuple(
            s for _ in parts for s in (loop(inner, depth - 1) if depth and rng.random() < 0.9 else statements(inner))
        )
        return (For(inner[-1], extent, LoopKind.SERIAL, body),)

    return Kernel(
        "nest", BUFFERS, tuple(s for _ in range(rng.choice([1, 1, 2])) for s in loop([], rng.choice([0, 1, 1, 2])))
    )


def random_step(rng: random.Random, kernel: Kernel) -> tuple[str, tuple, dict] | None:
    """One that suits the kernel's shape, so that only a dependence or a limit can be against it."""
    loops = [node for node in walk(*kernel.body) if isinstance(node, For)]
    if not loops:
        return None
    loop, kind = rng.choice(loops), rng.choice(KINDS)
    name = loop.var.name
    blocks = [kernel.body, *(each.body for each in loops)]
    neighbours = [
        (a, b)
        for block in blocks
        for a, b in pairwise(block)
        if isinstance(a, For) and isinstance(b, For) and a.extent is b.extent
    ]
    nested = [(each, each.body[0]) for each in loops if len(each.body) == 1 and isinstance(each.body[0], For)]
    match kind:
        case "split":
            return kind, (name, rng.choice([1, 2, 2, 3, 4])), {"tail": rng.choice(["guard", "guard", "cut", "perfect"])}
        case "reorder" | "collapse" if nested:
            outer, second = (each.var.name for each in rng.choice(nested))
            return ("reorder", (second, outer), {}) if kind == "reorder" else ("fuse", (outer, second), {})
        case "fuse" if neighbours:
            return kind, tuple(each.var.name for each in rng.choice(neighbours)), {}
        case "fission":
            return kind, (name,), {"after": rng.choice([1, 1, 2])}
        case "unroll":
            return kind, (name,), {}
        case "vectorize":
            return kind, (name, rng.choice([2, 4, 8])), {}
        case "parallel":
            return kind, (rng.choice([s for s in kernel.body if isinstance(s, For)] or loops).var.name,), {}
        case "bind":
            return kind, (name, "thread"), {}
        case "stage":
            buffer = rng.choice(loads(loop)).buffer
            moving = [each.var.name for each in walk(*loop.body) if isinstance(each, For)]
            order = rng.sample(moving, len(moving)) if rng.random() < 0.3 else []
            return kind, (buffer.name, name), {"memory": rng.choice(["scratch", "register", "shared"]), "order": order}
        case "lift" if allocated(loop):
            return kind, (rng.choice(allocated(loop)).name, name), {"expand": rng.random() < 0.6}
        case "pipeline" if staged := [each for each in loops if isinstance(each.body[0], Allocate)]:
            return kind, (rng.choice(staged).var.name,), {"stages": rng.choice([2, 2, 3])}
    return None


KINDS = [
    *(
        "split",
        "reorder",
        "collapse",
        "fuse",
        "fission",
        "unroll",
        "vectorize",
        "parallel",
        "bind",
        "stage",
        "stage",
        "lift",
        "pipeline",
        "reorder",
        "fuse",
    )
]


def random_arrays(seed: int) -> dict:
    return {
        buffer: np.random.default_rng([seed, n]).integers(-9, 10, buffer.extents, np.int32)
        for n, buffer in enumerate(BUFFERS)
    }
