"""`quantize_model`: from a checkpoint to a saved model, in given formats or in the best ones for a size."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from numbers import Real
from typing import Final, TypeVar

import numpy as np

from bitlathe.backends.registry import backend_for
from bitlathe.checkpoints.files import read_user_text
from bitlathe.checkpoints.saved import check_destination, check_save, save_checkpoint
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.formats.format import F32, Format
from bitlathe.llm.calibration.allocation import PROBED
from bitlathe.llm.calibration.products import blas_threads
from bitlathe.llm.calibration.samples import LENGTH, SEQUENCES, read_samples, written_samples
from bitlathe.llm.calibration.sensitivity import FITTING_SEQUENCES, PROBE_TOKENS, divergences
from bitlathe.llm.calibration.sizing import Sizing
from bitlathe.llm.calibration.stages import Pipeline
from bitlathe.llm.calibration.sweep import changed_formats, sweep
from bitlathe.llm.calibration.workspace import workspace_for
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision, WeightFormats
from bitlathe.llm.weights import wanted_tensors
from bitlathe.progress import Progress, silent
from bitlathe.quantisers.encoder import Method
from bitlathe.runtime import cache
from bitlathe.targets.host import describe_target

T = TypeVar("T")
Path = str | os.PathLike[str]

# The work for each token, in passes of the model in f32. They only apportion the progress that is shown.
_WRITING: Final = 0.8
_FITTING: Final = 4


def quantize_model(
    model: Path,
    output: Path,
    *,
    bits: float | None = None,
    weights: WeightFormats = None,
    head: str | Format | None = None,
    calibrate: Path | None = None,
    method: Method | None = None,
    target: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> int:
    """Save a model in the folder `output`, and return the bytes of its tensors.

    With `bits`, the mean over every weight, each matrix gets the format that makes the best model of that size, among
    those whose decoders keep up with memory on `target`. The rounding is then fitted to the text file `calibrate`, or
    else to text that the model writes. Without `bits`, `weights` and `head` give the formats, as they do for `LLM`.
    A call that is interrupted goes on where it stopped. `progress` gets the activity, the work done and all the work.
    """
    progress = progress or silent
    precision = Precision.parse(weights, head, F32, method)  # Nothing runs, so any checkpoint's activations will do.
    check_request(precision, calibrate, bits, target)
    check_destination(output)
    engine = Engine(model, precision, None, threads, progress)
    return save_quantised(engine, precision, output, progress, calibrate, bits, target, overwrite)


def check_request(
    precision: Precision, text: Path | None, bits: float | None = None, target: str | None = None
) -> None:
    """What can be refused before any model is read."""
    if bits is not None and (isinstance(bits, bool) or not isinstance(bits, Real)):
        raise BitlatheError(f"bits is {bits!r:.40}. Use a number, such as 3.5.")
    if bits is not None and precision.weights:
        raise BitlatheError(
            "--bits chooses the formats. Leave out --weights, or give only patterns, as in k_proj=int8."
        )
    if bits is None and target is not None:
        raise BitlatheError("a saved model runs on any target. --target only guides --bits, so give that too.")
    backend_for(describe_target(target))
    if text is not None:
        if bits is None and not (precision.weights or precision.patterns or precision.head):
            raise BitlatheError("--calibrate has nothing to quantise. Give --bits or --weights too.")
        read_user_text(text)


def save_quantised(
    engine: Engine,
    precision: Precision,
    folder: Path,
    progress: Progress,
    text: Path | None,
    bits: float | None = None,
    target: str | None = None,
    overwrite: bool = False,
) -> int:
    """The engine must be for this machine's CPU, if there is a text or a size."""
    sizing = None if bits is None else Sizing(engine, precision, bits, backend_for(describe_target(target)))
    tensors = sizing.tensors if sizing else wanted_tensors(engine.network(precision)[0])
    save = partial(
        save_checkpoint, folder, engine.checkpoint, progress=progress, threads=engine.threads, overwrite=overwrite
    )
    if text is None and not sizing:
        return save(tensors=tensors)

    check_save(folder, engine.checkpoint, tensors, overwrite)  # Before the minutes that calibration takes.
    samples = None if text is None else read_samples(engine, text)
    pipeline = Pipeline(engine, len(samples[0]) if samples else min(LENGTH, engine.geometry.context))
    if not changed_formats(pipeline, tensors).keys() & {m.name for m in pipeline.net.active_matrices}:
        raise ModelError(
            "there is nothing to calibrate: every matrix keeps its format, or has 16 bits or more. "
            "Start from the unquantised model, and give --weights a narrower format."
        )
    source = engine.checkpoint.tensors.identity, json.dumps(samples)
    meter = _Meter(progress, pipeline, samples, sizing)
    key = cache.cache_key("calibration", *source, repr((precision, bits, describe_target(target).name)))
    with workspace_for(check_destination(folder), key) as workspace, blas_threads(1):

        def remembered(name: str, compute: Callable[[], T], *more: str) -> T:
            """What does not depend on the size is also cached, for other sizes of the same model."""
            return workspace.remembered(name, partial(_cached, cache.cache_key(name, *source, *more), compute))

        samples = samples or remembered("samples", partial(written_samples, engine, meter.writing))
        if sizing and sizing.choices:
            measure = partial(_measured, engine, samples, sizing, meter.measuring)
            tensors = sizing.allocated(remembered("divergences", measure, *sizing.choices))
        method = precision.method or ("nearest" if sizing else None)
        return save(tensors=sweep(pipeline, samples, tensors, method, workspace, meter.fitting))


def _measured(
    engine: Engine, samples: Sequence[list[int]], sizing: Sizing, on_stage: Callable[[int], None]
) -> dict[str, float]:
    """Only the probe's second half is scored, where its tokens have some context."""
    length = min(PROBE_TOKENS, len(samples[0]))
    varied = sorted((sample[:length] for sample in samples), key=lambda sample: len(set(sample)))
    some = [varied[len(varied) // 2], *(sample[:length] for sample in samples[:FITTING_SEQUENCES])]
    some[1:] = [sample for sample in some[1:] if sample != some[0]] or some[1:]
    return divergences(Pipeline(engine, length, length // 2), some, sizing.choices, PROBED, on_stage)


def _cached(key: str, compute: Callable[[], T]) -> T:
    if (content := cache.load(key)) is None:
        text = np.frombuffer(json.dumps(compute()).encode(), np.uint8)
        content = cache.save(key, len(text), lambda entry: np.copyto(entry, text))
    value: T = json.loads(content.tobytes())
    return value


class _Meter:
    """Reports the three phases as shares of one total, so that the time left is that of the whole."""

    def __init__(
        self, progress: Progress, pipeline: Pipeline, samples: Sequence[list[int]] | None, sizing: Sizing | None
    ) -> None:
        tokens, sizes = (
            len(samples or range(SEQUENCES)) * pipeline.length,
            [stage.products for stage in pipeline.stages],
        )
        branches = accumulate((len(stage.takers) for stage in pipeline.stages), initial=_FITTING * FITTING_SEQUENCES)
        measuring = (bool(sizing) * count * PROBE_TOKENS * size for count, size in zip(branches, sizes, strict=False))
        self._measured = [*accumulate(measuring, initial=0 if samples else round(_WRITING * tokens * sum(sizes)))]
        fitting = (_FITTING * tokens * size for size in sizes[:-1])  # The head is never run.
        self._progress, self._fitted = progress, [*accumulate(fitting, initial=self._measured[-1])]
        self._total = self._fitted[-1] + FITTING_SEQUENCES * PROBE_TOKENS * sizes[-1]

    def writing(self, share: float) -> None:
        self._progress("Writing text", round(share * self._measured[0]), self._total)

    def measuring(self, stage: int) -> None:
        self._progress("Measuring sensitivities", self._measured[stage], self._total)

    def fitting(self, stage: int) -> None:
        self._progress("Rounding", self._fitted[stage], self._total)
