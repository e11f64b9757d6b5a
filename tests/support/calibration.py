"""What calibration sees inside a model."""

import numpy as np

from bitlathe.formats.names import weight_format
from bitlathe.llm.calibration.fitting import Fitter
from bitlathe.llm.calibration.stages import Pipeline
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision


def staged(folder, tokens):
    """Each stage, with the values that it starts from, and then the pipeline with its logits."""
    pipeline = Pipeline(Engine(folder, Precision()), len(tokens))
    values = pipeline.start(tokens)
    for stage in pipeline.stages:
        yield stage, values
        values = pipeline.compiled(stage)({})(values)
    yield None, values[pipeline.logits]


def calibration_moments(folder, tokens, monkeypatch):
    """The lower triangle of the second moment that each matrix is fitted to, in the unquantised model."""
    moments, compensation = {}, Fitter._compensation

    def noting(self, matrix, moment, *others):
        moments[matrix.name] = np.tril(moment)
        return compensation(self, matrix, moment, *others)

    monkeypatch.setattr(Fitter, "_compensation", noting)
    for stage, values in staged(folder, tokens):
        for matrices in stage.takers if stage else ():
            formats = {matrix.name: weight_format("int4_g32") for matrix in matrices}
            assert len([*Fitter(stage, [values], None, formats, "nearest", 1).fit(matrices)]) == len(matrices)
    return moments
