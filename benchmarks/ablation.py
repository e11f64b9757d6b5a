"""What each optimisation is worth: a model's speed with one of them turned off at a time.

The compiler has no switches for this. Each variant is a process of its own, in which a part of it is patched.
"""

import argparse
import operator
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import filterfalse
from multiprocessing import get_context
from statistics import median
from typing import Any, Final
from unittest.mock import patch

import numpy as np
from method import each_round, print_table
from models import DECODE_TOKENS, PROMPT_TOKENS, check_answer

from bitlathe.backends.cpu.backend import CpuBackend
from bitlathe.backends.cpu.gemm.cost import Schedule, fewest_panels
from bitlathe.backends.cpu.gemm.template import Gemm
from bitlathe.backends.cpu.gemm.view import views_of
from bitlathe.decode import packing
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.reader import Reader
from bitlathe.decode.recipe import BYTES_PER_LANE, Recipe
from bitlathe.formats.codec import Array, Encoded
from bitlathe.graph import pipeline
from bitlathe.graph.fusion import grouping
from bitlathe.graph.passes import inline
from bitlathe.ir.expr import Buffer, Expr, iota, join, lift, static, unflatten
from bitlathe.ir.types import i16
from bitlathe.llm import engine, weights
from bitlathe.llm.precision import Precision
from bitlathe.llm.timing import decode_rate, prompt_rate
from bitlathe.quantisers import packer
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import find_cpu
from bitlathe.targets.instruction import Instruction

_PLAIN_TASK: Final = 32  # Rows, and columns.


@dataclass(frozen=True)
class _RowByRow:
    """A plane of codes whose rows follow each other, as in a file. A vector then takes a load for each lane."""

    plane: Buffer

    @property
    def extents(self) -> tuple[int, ...]:
        return self.plane.extents

    def __getitem__(self, indices: tuple[Expr, Expr, Expr, Expr]) -> Expr:
        (strip, block, vector, place), (_, blocks, vectors, width) = indices, self.extents

        def at(lane: Expr, byte: Expr) -> Expr:
            offset = ((lane * blocks + block) * vectors + vector) * BYTES_PER_LANE + byte
            return self.plane[strip, *unflatten(offset, self.plane.shape[1:])]

        if place is iota(width):
            return join([at(lift(lane), iota(BYTES_PER_LANE)) for lane in range(width // BYTES_PER_LANE)])
        return at(place // BYTES_PER_LANE, place % BYTES_PER_LANE)


def without_derived_layouts() -> None:
    codes, operations = Decoder._codes, Recipe.operations

    def pack(planes: tuple[Array, ...], encoded: Encoded, layout: packing.Packing, first_row: int) -> None:
        packer.pack(planes, encoded, layout, first_row)
        strips = planes[0][first_row // layout.lanes : -(-(first_row + encoded.shape[0]) // layout.lanes)]
        strips[...] = strips.reshape(len(strips), -1, layout.lanes, BYTES_PER_LANE).swapaxes(1, 2).reshape(strips.shape)

    def row_by_row(decoder: Decoder) -> Any:
        return _RowByRow(decoder.planes[0]), *decoder.planes[1:]

    _replace(weights, "pack", pack)
    _replace(Decoder, "_codes", lambda self, *place: codes(replace(self, planes=row_by_row(self)), *place))
    _replace(Decoder, "reader", property(lambda self: Reader.of(self.packing, iter(row_by_row(self)))))
    # The solver is told of the dearer decoder, so that it can convert a panel once.
    _replace(Recipe, "operations", lambda self, instruction: operations(self, instruction) + instruction.rows)


def without_instructions(is_dropped: Callable[[Instruction], bool]) -> None:
    def find_target(name: str | None) -> Cpu:
        cpu = find_cpu(name)
        kept = tuple(filterfalse(is_dropped, cpu.family.instructions))
        return replace(cpu, family=replace(cpu.family, instructions=kept))

    _replace(engine, "find_target", find_target)


def without_solved_tiles() -> None:
    def schedules(self: Gemm, cpu: Cpu) -> tuple[Schedule]:
        view = views_of(self.contraction, cpu)[0]
        bundle = fewest_panels(view.c.epilogue.granule, cpu.lanes)
        panels = max(_PLAIN_TASK // cpu.lanes // bundle, 1) * bundle
        stages_rows = view.product({}).row_stagings[0]
        return (Schedule(1, 1, False, True, _PLAIN_TASK, panels, static(view.c.length), stages_rows),)

    _replace(Gemm, "schedules", schedules)


def without_fusion() -> None:
    fused = inline._fused
    _replace(inline, "_fused", lambda producer, *rest: fused(producer, *rest) if inline._is_view(producer) else None)
    _replace(grouping._Grouper, "host", lambda *_: None)
    _replace(CpuBackend, "row_blocks", lambda *_: ())
    _replace(pipeline, "fuse_rows", lambda grouped, *_: grouped)


def without_threads() -> None:
    os.environ["BITLATHE_THREADS"] = "1"


VARIANTS: Final[dict[str, Callable[[], None]]] = {
    "Nothing": lambda: None,
    "Derived layouts": without_derived_layouts,
    "Sums in 16 bits": partial(without_instructions, lambda each: each.sums.element == i16),
    "All integer sums": partial(without_instructions, lambda each: each.is_integer),
    "Solved tiles": without_solved_tiles,
    "Fusion": without_fusion,
    "Threads": without_threads,
}


def _replace(owner: object, name: str, value: object) -> None:
    """For good. It fails if the compiler no longer has that name."""
    patch.object(owner, name, value).start()


def _start(variant: str, folder: str) -> None:
    os.environ["BITLATHE_CACHE"] = folder  # The patches are no part of a cache key.
    VARIANTS[variant]()


@cache
def _engine(model: str, format: str | None, target: str | None) -> engine.Engine:
    check_answer(loaded := engine.Engine(model, Precision.parse(format), target))
    return loaded


def _rate(loaded: engine.Engine, is_prompt: bool) -> float:
    return prompt_rate(loaded.load(), PROMPT_TOKENS) if is_prompt else decode_rate(loaded.load(), DECODE_TOKENS)


def _logits(loaded: engine.Engine) -> Array:
    return loaded.logits(range(100, 140))


def _with_engine(arguments: argparse.Namespace, function: Callable[..., Any], *more: object) -> Any:
    return function(_engine(arguments.model, arguments.weights, arguments.target), *more)


def _check(logits: Sequence[Array]) -> None:
    """Sums of another length would change the last bits, and rounding the activations amplifies that."""
    for variant, own in zip(VARIANTS, logits, strict=True):
        if not np.linalg.norm(own - logits[0]) < 0.1 * np.linalg.norm(logits[0]):
            raise SystemExit(f"with {variant.lower()} turned off, the logits are wrong")


def _cell(rates: dict[str, list[float]], variant: str) -> str:
    """Some differences are smaller than a machine's drift, so the ratio is taken within each round."""
    return f"{median(rates[variant]):.0f} ({median(map(operator.truediv, rates[variant], rates['Nothing'])):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="its matrices must have 8 bits or fewer")
    parser.add_argument("--weights")
    parser.add_argument("--target")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        children = {}
        for variant in VARIANTS:
            start = partial(_start, variant, stack.enter_context(tempfile.TemporaryDirectory()))
            children[variant] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), start))

        def ask(variant: str, function: Callable[..., Any], *more: object) -> Any:
            return children[variant].submit(_with_engine, arguments, function, *more).result()

        _check([ask(variant, _logits) for variant in VARIANTS])
        prompt, decode = (
            each_round({variant: partial(ask, variant, _rate, is_prompt) for variant in VARIANTS}, arguments.rounds)
            for is_prompt in (True, False)
        )
    print_table(
        ["Turned off", f"Prompt of {PROMPT_TOKENS}", f"Decode of {DECODE_TOKENS}"],
        [[variant, _cell(prompt, variant), _cell(decode, variant)] for variant in VARIANTS],
    )


if __name__ == "__main__":
    main()
