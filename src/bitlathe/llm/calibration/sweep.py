"""The pass that quantises a model: stage by stage, with the original running beside it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Final

from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.elements import bfloat16
from bitlathe.formats.format import F32, Format
from bitlathe.llm.calibration.fitting import Fitter
from bitlathe.llm.calibration.stages import Pipeline, Stage, Values
from bitlathe.llm.calibration.workspace import Workspace
from bitlathe.llm.weights import in_format
from bitlathe.quantisers.encoder import Method

_WIDE: Final = 4096  # Inputs with so many columns are kept in bf16.


def sweep(
    pipeline: Pipeline,
    samples: Sequence[Sequence[int]],
    tensors: Mapping[str, Stored],
    method: Method | None,
    workspace: Workspace,
    on_stage: Callable[[int], None],
) -> dict[str, Stored]:
    """The `tensors`, each in its format, with those that are quantised from an input fitted to that input."""
    formats, result = changed_formats(pipeline, tensors), dict(tensors)
    unfitted = {m.name for stage in pipeline.stages for each in stage.takers for m in each} & formats.keys()
    # A tied embedding is fitted last. Until then it is taken as it is.
    rounded = {name: tensors[name] for name in formats.keys() - unfitted}
    first, streams = workspace.resumed(pipeline) or (0, [[*map(pipeline.start, samples)] for _ in range(2)])
    originals, quantised = streams
    for number, stage in enumerate(pipeline.stages):
        takers = [each for each in stage.takers if each[0].name in formats]
        if number >= first:
            on_stage(number)
            workspace.keep_streams(pipeline, number, streams)
            fitter = Fitter(stage, quantised, originals, formats, method, pipeline.threads)
            for matrix, fitted in (pair for matrices in takers for pair in fitter.fit(matrices)):
                workspace.keep_matrix(matrix.name, fitted.stored())
            del fitter
        for name in (matrix.name for matrices in takers for matrix in matrices):
            result[name] = rounded[name] = replace(workspace.matrix(name, tensors[name]), order=tensors[name].order)
            unfitted.remove(name)
        if not unfitted:
            break
        if number >= first:
            load, following = pipeline.compiled(stage), pipeline.stages[number + 1]
            _advance(originals, load({}), following)
            _advance(quantised, load(as_floats(stage, rounded)), following)
    return result


def changed_formats(pipeline: Pipeline, tensors: Mapping[str, Stored]) -> dict[str, Format]:
    """The format of each matrix that is to be quantised."""
    formats = {matrix.name: (tensors[matrix.name].format, own.format) for matrix, own in pipeline.net.matrices.items()}
    return {name: format for name, (format, own) in formats.items() if format.is_scaled and format != own}


def as_floats(stage: Stage, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Those of the tensors that a stage reads, in the type in which it does."""
    read = (matrix for matrices in stage.matrices for matrix in matrices if matrix.name in tensors)
    return {matrix.name: in_format(matrix.name, tensors[matrix.name], matrix.format or F32, None) for matrix in read}


def _advance(stream: list[Values], run: Callable[[Values], Values], following: Stage) -> None:
    """In place, so that each sequence's old values are freed. Wide inputs are most of the memory, and go to bf16."""
    assert following.input
    for number, values in enumerate(stream):
        stream[number] = values = run(values)
        if (rows := values[following.input.rows]).shape[1] >= _WIDE:
            values[following.input.rows] = rows.astype(bfloat16())
