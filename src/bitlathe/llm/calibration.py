"""Quantising a model with a text: the stored model reads it, and each matrix is fitted to the inputs that it saw."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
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


def _by_input(net: Network) -> list[list[Buffer]]:
    """The matrices that are to be quantised, with those that share an input together."""
    groups: dict[Buffer, list[Buffer]] = {}
    for matrix, x in net.inputs.items():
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
    """The sum of `x x^T` over the inputs x of each named matrix."""
    net = engine.network(Precision(activations=F32))[0]
    inputs = {matrix.name: x for matrix, x in net.inputs.items()}
    batcher = Batcher(net, [inputs[name] for name in names], engine.threads, engine.limits, progress)
    moments = [np.zeros((static(inputs[name].shape[1]),) * 2, np.float32) for name in names]
    for done, window in enumerate(windows):
        progress("Reading the text", done, len(windows))
        for moment, x in zip(moments, batcher.outputs(window), strict=True):
            moment += x.T @ x
    for name, moment in zip(names, moments, strict=True):
        if not np.isfinite(moment).all():
            raise ModelError(f"the inputs of {name} overflow on this text. Quantise without calibration.")
    return moments
