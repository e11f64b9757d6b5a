"""How much each matrix's rounding costs: the KL divergence of the model in which it alone is quantised.

All those models are one pass. Each branches off from the original at its matrix's stage, with a short probe text.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Final

import numpy as np

from bitlathe.checkpoints.stored import Stored
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Buffer
from bitlathe.llm.calibration.fitting import Fitter
from bitlathe.llm.calibration.stages import Pipeline, Stage, Values
from bitlathe.llm.calibration.sweep import as_floats
from bitlathe.llm.weights import in_format

PROBE_TOKENS: Final = 128
FITTING_SEQUENCES: Final = 12

_MOST_CHANGE: Final = 60  # Of a logit, so that its exponential is finite.


def divergences(
    pipeline: Pipeline,
    samples: Sequence[Sequence[int]],
    names: Collection[str],
    format: Format,
    on_stage: Callable[[int], None],
) -> dict[str, float]:
    """The divergence of each named matrix in one format. A projection's experts go by the name of the first.

    The first sample is the probe, and the others give the inputs that the rounding is fitted to.
    """
    probe, *others = map(pipeline.start, samples)
    branches, totals = list[tuple[str, Values]](), defaultdict[str, float](float)
    for number, stage in enumerate(pipeline.stages):
        on_stage(number)
        load, is_last = pipeline.compiled(stage), stage is pipeline.stages[-1]
        run, formats = load({}), dict.fromkeys((m.name for each in stage.matrices + stage.takers for m in each), format)
        before, probe = probe, run(probe)
        finished = partial(_scored, totals, _Divergence(probe[pipeline.logits]), pipeline.logits) if is_last else _kept
        for at, (name, values) in enumerate(branches):
            branches[at] = finished(name, run(values))
        fitter = Fitter(stage, others, None, formats, "nearest", pipeline.threads)
        others = [] if is_last else [*map(run, others)]
        for matrices in (each for each in stage.matrices if each[0].name in names):
            rounded = dict(_rounded(stage, matrices, fitter))
            branches.append(finished(matrices[0].name, load(as_floats(stage, rounded))(before)))
    if not np.isfinite([*totals.values()]).all():
        raise ModelError("the model gives logits that are not finite. Check its weights.")
    return {name: max(total, 1e-12) for name, total in totals.items()}


def _rounded(stage: Stage, matrices: tuple[Buffer, ...], fitter: Fitter) -> Iterator[tuple[str, Stored]]:
    """The matrices quantised, with error feedback if they multiply the stage's own input."""
    if matrices in stage.takers:
        yield from ((matrix.name, fitted.stored()) for matrix, fitted in fitter.fit(matrices))
        return
    for matrix in matrices:
        yield matrix.name, in_format(matrix.name, stage.net.matrices[matrix], fitter.formats[matrix.name], "nearest")


def _kept(name: str, values: Values) -> tuple[str, Values]:
    return name, values


def _scored(
    totals: dict[str, float], divergence: "_Divergence", logits: Buffer, name: str, values: Values
) -> tuple[str, Values]:
    """A branch's logits are dropped at once: together they would take gigabytes."""
    totals[name] += divergence(values[logits])
    return name, {}


class _Divergence:
    """The mean KL divergence from some logits, worked out from the differences so that small ones are not lost."""

    def __init__(self, logits: Array) -> None:
        self._logits, self._probabilities = logits, np.exp(logits - logits.max(axis=1, keepdims=True))
        self._probabilities /= self._probabilities.sum(axis=1, keepdims=True)

    def __call__(self, logits: Array) -> float:
        changes = logits - self._logits
        changes -= np.vecdot(self._probabilities, changes)[:, None]
        return float(np.log1p(np.vecdot(self._probabilities, np.expm1(changes.clip(max=_MOST_CHANGE)))).mean())
