"""Quantising a model with a text: the stored model reads it, and each matrix is fitted to the inputs that it saw."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array
from bitlathe.formats.compensation import Compensation
from bitlathe.formats.format import F32
from bitlathe.ir.expr import Buffer, static
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.corpus import windows_of
from bitlathe.llm.engine import Engine
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.llm.weights import wanted_tensors
from bitlathe.progress import Progress

_WINDOW_TOKENS: Final = 512
_MOST_WINDOWS: Final = 64
_PRIOR_ROWS: Final = 0.25  # For each column of an expert.
_MOMENT_BYTES: Final = 2 << 30  # Held at once. A model with more reads the text once for each share of its layers.


def calibrated_tensors(
    engine: Engine, precision: Precision, text: str | os.PathLike[str], progress: Progress
) -> dict[str, Stored]:
    net = engine.network(precision)[0]
    tensors, windows = wanted_tensors(net), windows_of(engine, text, _WINDOW_TOKENS)
    windows = [windows[at] for at in np.linspace(0, len(windows) - 1, min(len(windows), _MOST_WINDOWS), dtype=int)]
    groups, done = _by_input(net), 0
    if not groups:
        raise ModelError(
            "there is nothing to calibrate: every matrix keeps its format, or has 16 bits or more. "
            "Start from the unquantised model, and give --weights a narrower format."
        )
    for some in _passes(groups):
        moments = _moments(engine, [matrices[0].name for matrices in some], windows, progress)
        for matrices in some:
            progress("Compensating", done, len(groups))
            compensation, done = Compensation(moments.pop(0)), done + 1
            for matrix in matrices:
                name, stored = matrix.name, net.matrices[matrix]
                values = stored.values(0, stored.shape[0], name)
                encoded = compensation.encode(values, tensors[name].format, precision.method, name)
                tensors[name] = replace(tensors[name], read=encoded.rows)
    return tensors


@dataclass(frozen=True, slots=True)
class _Input:
    """The rows that some matrices multiply: all those of `rows`, or else the ones that are routed to an expert."""

    rows: Buffer
    chosen: Buffer | None = None
    expert: int = 0


def _inputs(net: Network) -> dict[Buffer, _Input]:
    routed = {m: _Input(s.inputs, s.chosen, e) for s in net.stacks.values() for e, m in enumerate(s.members)}
    return {matrix: _Input(x) for matrix, x in net.inputs.items()} | routed


def _by_input(net: Network) -> list[list[Buffer]]:
    """The matrices that are to be quantised, with those that share an input together."""
    groups: dict[_Input, list[Buffer]] = {}
    for matrix, x in _inputs(net).items():
        if matrix.format and matrix.format.is_scaled and matrix.format != net.matrices[matrix].format:
            groups.setdefault(x, []).append(matrix)
    return list(groups.values())


def _passes(groups: Sequence[list[Buffer]]) -> Iterator[list[list[Buffer]]]:
    some: list[list[Buffer]] = []
    for group in groups:
        if some and sum(4 * static(each[0].shape[1]) ** 2 for each in (*some, group)) > _MOMENT_BYTES:
            yield some
            some = []
        some.append(group)
    if some:
        yield some


def _moments(engine: Engine, names: Sequence[str], windows: Sequence[list[int]], progress: Progress) -> list[Array]:
    """The sum of `x x^T` over the inputs x of each named matrix.

    An expert may get few rows, or none. So it also gets some rows' worth of the squares of its layer's inputs.
    """
    net = engine.network(Precision(activations=F32))[0]
    by_name = {matrix.name: (x, static(matrix.shape[1])) for matrix, x in _inputs(net).items()}
    inputs = [by_name[name] for name in names]
    outputs = [*dict.fromkeys(buffer for x, _ in inputs for buffer in (x.rows, x.chosen) if buffer)]
    batcher = Batcher(net, outputs, engine.threads, engine.limits, progress)
    moments = [np.zeros((columns, columns), np.float32) for _, columns in inputs]
    squares = {x.rows: np.zeros(columns, np.float32) for x, columns in inputs if x.chosen}
    for done, window in enumerate(windows):
        progress("Reading the text", done, len(windows))
        arrays = dict(zip(outputs, batcher.outputs(window), strict=True))
        for moment, (x, columns) in zip(moments, inputs, strict=True):
            rows = arrays[x.rows].reshape(-1, columns)
            rows = rows[arrays[x.chosen].ravel() == x.expert] if x.chosen else rows
            moment += rows.T @ rows
        for buffer, mean in squares.items():
            mean += np.square(arrays[buffer]).reshape(-1, len(mean)).mean(axis=0) / len(windows)
    for name, moment, (x, columns) in zip(names, moments, inputs, strict=True):
        if x.chosen:
            moment[np.diag_indices(columns)] += _PRIOR_ROWS * columns * squares[x.rows]
        if not np.isfinite(moment).all():
            raise ModelError(f"the inputs of {name} overflow on this text. Quantise without calibration.")
    return moments
