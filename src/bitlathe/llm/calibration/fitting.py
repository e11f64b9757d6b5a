"""Fitting the matrices of one input to the rows that the original model, and the quantised one so far, give them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np

from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Buffer
from bitlathe.llm.calibration.compensation import Compensation
from bitlathe.llm.calibration.products import add_product, product
from bitlathe.llm.calibration.stages import Stage, Values
from bitlathe.locks import cached_property
from bitlathe.quantisers.encoder import Method

_BATCH_ROWS: Final = 1024
_HELD_OUT: Final = 8  # One sequence in so many judges how far a correction can be trusted.
_PRIOR_ROWS: Final = 0.25  # For each column of an expert: so many rows' worth of the squares of its layer's inputs.
_WIDEST_CHANNELS: Final = 256
_DAMPING: Final = 4  # Times the columns for each row of the sample, and at most this. Less fits the sample's noise.
_GATHERED_DAMPING: Final = 0.1  # Of a typical input's square: what a tied head's errors also cost as an embedding's.
_MOST_TRUST: Final = 1.25


class Fitted(NamedTuple):
    encoded: Encoded
    channels: Array | None = None

    def stored(self) -> Stored:
        channels = None if self.channels is None else self.channels.copy
        return Stored(self.encoded.shape, self.encoded.format, self.encoded.rows, channels=channels)


@dataclass(frozen=True)
class Fitter:
    """Both streams hold each sequence's values at the start of the stage. With no `originals`, they are the same."""

    stage: Stage
    quantised: Sequence[Values]
    originals: Sequence[Values] | None
    formats: Mapping[str, Format]  # Of the matrices that are to be quantised.
    method: Method | None
    threads: int
    _drift_map: list[Array] = field(default_factory=list)

    def fit(self, matrices: Sequence[Buffer]) -> Iterator[tuple[Buffer, Fitted]]:
        """Quantise one of the stage's `takers`: a matrix, or all the experts of a projection."""
        format = self.formats[matrices[0].name]
        assert self.stage.input
        if self.stage.input.chosen:
            for expert, matrix in enumerate(matrices):
                compensation = self._compensation(matrix, *self._routed_moment(matrix, expert), format, None)
                yield matrix, Fitted(compensation.encode(self._values(matrix), self.method, matrix.name))
            return
        (matrix,), rows = matrices, sum(len(each[self.stage.input.rows]) for each in self.quantised)
        moment, is_tied = self._moment, matrix in self.stage.net.gathered
        channels = self._channels if format.rotation and not is_tied else None
        if is_tied:
            moment = moment + np.diag(np.full(len(moment), _GATHERED_DAMPING * np.median(np.diag(moment)), np.float32))
        compensation, values = self._compensation(matrix, moment, rows, format, channels), self._values(matrix)
        if self.originals and len(self.quantised) > 1 and not is_tied:
            values += self._correction(values, compensation)
        yield matrix, Fitted(compensation.encode(values, self.method, matrix.name), channels)

    def _compensation(
        self, matrix: Buffer, moment: Array, rows: int, format: Format, channels: Array | None
    ) -> Compensation:
        if not np.isfinite(np.diag(moment)).all():
            raise ModelError(f"the inputs of {matrix.name} overflow on this text. Quantise without calibration.")
        return Compensation(moment, format, _DAMPING * min(len(moment) / max(rows, 1), 1), self.threads, channels)

    def _values(self, matrix: Buffer) -> Array:
        stored = self.stage.net.matrices[matrix]
        return stored.values(0, stored.shape[0], matrix.name).astype(np.float32)

    @cached_property
    def _residual(self) -> Buffer | None:
        """What the product is added to, if the input has one matrix. Its errors can then be corrected too."""
        (first, *_), *others = self.stage.takers
        residual = None if others else self.stage.net.residuals.get(first)
        return residual if residual in self.quantised[0] else None

    @cached_property
    def _emphases(self) -> list[Array] | None:
        """What each row counts for. A few tokens have huge residuals, beside which their errors are small."""
        if not self._residual:
            return None
        lengths = np.array([np.linalg.norm(each[self._residual], axis=1) for each in self.originals or self.quantised])
        usual = max(float(np.median(lengths)), 1e-30)
        return [*(usual / np.maximum(lengths, usual))[..., None]]

    def _rows(self, stream: Sequence[Values], buffer: Buffer, numbers: Sequence[int]) -> Array:
        rows = np.concatenate([stream[number][buffer] for number in numbers], dtype=np.float32)
        if self._emphases:
            rows *= np.concatenate([self._emphases[number] for number in numbers])
        return rows

    def _batches(self, is_held_out: bool | None = None) -> Iterator[list[int]]:
        """The numbers of the sequences, or of those that are or are not held out, some at a time."""
        assert self.stage.input
        numbers = [n for n in range(len(self.quantised)) if is_held_out in (None, n % _HELD_OUT == 0)]
        step = max(_BATCH_ROWS // len(self.quantised[0][self.stage.input.rows]), 1)
        return (numbers[start : start + step] for start in range(0, len(numbers), step))

    @cached_property
    def _moment(self) -> Array:
        assert self.stage.input
        x = self.stage.input.rows
        moment = np.zeros([self.quantised[0][x].shape[1]] * 2, np.float32)
        for numbers in self._batches():
            rows = self._rows(self.quantised, x, numbers)
            add_product(moment, rows.T, rows, self.threads, is_symmetric=True)
        return moment

    @cached_property
    def _channels(self) -> Array:
        """Scales that make the columns of the input's matrices equally large, so that each row is about normal."""
        squares = np.zeros(self.stage.takers[0][0].extents[1])
        for matrix, *_ in self.stage.takers:
            own = np.square(self._values(matrix))
            squares += (1 / np.maximum(own.mean(axis=1), 1e-30)) @ own
        logarithms = np.log2(np.maximum(squares, 1e-4 * np.median(squares) + 1e-30)) / 2
        return np.asarray(np.exp2(logarithms - logarithms.mean()).clip(1 / _WIDEST_CHANNELS, _WIDEST_CHANNELS), "f2")

    def _drifts(self, numbers: Sequence[int]) -> tuple[Array, Array]:
        """Some inputs in the quantised model, and what they lack of those in the original."""
        assert self.stage.input and self.originals
        own, original = (self._rows(each, self.stage.input.rows, numbers) for each in (self.quantised, self.originals))
        original -= own
        return own, original

    def _correction(self, values: Array, compensation: Compensation) -> Array:
        """The change of a matrix that brings its results, with any residual, nearest to the original model's."""

        def misses(numbers: Sequence[int]) -> tuple[Array, Array]:
            assert self._residual and self.originals
            own, drift = self._drifts(numbers)
            theirs, ours = (self._rows(each, self._residual, numbers) for each in (self.originals, self.quantised))
            return own, product(drift, values.T, self.threads) + (theirs - ours)

        if self._residual:
            return self._regression(misses, len(values), compensation)
        if not self._drift_map:  # What predicts the inputs' own drift serves all their matrices.
            self._drift_map.append(self._regression(self._drifts, values.shape[1], compensation))
        return product(values, self._drift_map[0], self.threads)

    def _regression(
        self, pairs: Callable[[Sequence[int]], tuple[Array, Array]], outputs: int, compensation: Compensation
    ) -> Array:
        """The matrix that predicts the second of each pair from the first, as far as held-out rows bear it out."""
        cross = np.zeros((outputs, len(self._moment)), np.float32)
        for own, wanted in map(pairs, self._batches(is_held_out=False)):
            add_product(cross, wanted.T, own, self.threads)
        matrix, gained, made = compensation.correction(cross), 0.0, 0.0
        for own, wanted in map(pairs, self._batches(is_held_out=True)):
            moves = product(own, matrix.T, self.threads)
            gained, made = gained + np.vdot(moves, wanted), made + np.vdot(moves, moves)
        matrix *= np.clip(gained / (made or 1), 0, _MOST_TRUST)
        return matrix

    def _routed_moment(self, matrix: Buffer, expert: int) -> tuple[Array, int]:
        """An expert's second moment and number of rows. They may be few, so its layer's squares are a prior."""
        given, columns = self.stage.input, matrix.extents[1]
        assert given and given.chosen
        routed = (
            each[given.rows].reshape(-1, columns)[each[given.chosen].ravel() == expert] for each in self.quantised
        )
        rows, moment = np.concatenate([*routed], dtype=np.float32), np.diag(_PRIOR_ROWS * columns * self._squares)
        add_product(moment, rows.T, rows, self.threads, is_symmetric=True)
        return moment, len(rows)

    @cached_property
    def _squares(self) -> Array:
        assert self.stage.input
        x, columns = self.stage.input.rows, self.stage.takers[0][0].extents[1]
        means = [np.square(each[x], dtype=np.float32).reshape(-1, columns).mean(axis=0) for each in self.quantised]
        return np.asarray(np.mean(means, axis=0))
