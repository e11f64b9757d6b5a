"""The `quantize` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bitlathe.checkpoints.files import read_user_text
from bitlathe.checkpoints.saved import check_destination, check_save, save_checkpoint
from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.llm.calibration import calibrated_tensors
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.weights import wanted_tensors
from bitlathe.progress import Progress


def quantize(
    model: options.Model,
    output: Annotated[str, typer.Option(metavar="FOLDER", help="A new folder, or a saved model to replace.")],
    weights: options.Weights = None,
    head: options.Head = None,
    method: options.Method = None,
    calibrate: options.Calibrate = None,
    threads: options.Threads = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace even the model being read, or files of it that you edited.")
    ] = False,
) -> None:
    """Save a model in other formats, as safetensors that any machine can load."""
    precision = options.precision_of(
        weights, head, "f32", method
    )  # Nothing runs, so any checkpoint's activations will do.
    check_destination(output)
    check_calibration(calibrate, precision)
    with Status() as status:
        engine = Engine(model, precision, None, threads, status)
        size = save_quantised(engine, precision, calibrate, output, status, overwrite)
    print(f"wrote {output}: {size / 1e6:.1f} MB of weights", file=sys.stderr)


def check_calibration(text: Path | None, precision: Precision) -> None:
    if text is not None:
        if not (precision.weights or precision.patterns or precision.head):
            raise BitlatheError("--calibrate has nothing to quantise. Give --weights too.")
        read_user_text(text)


def save_quantised(
    engine: Engine, precision: Precision, text: Path | None, folder: str, progress: Progress, overwrite: bool = False
) -> int:
    tensors = wanted_tensors(engine.network(precision)[0])
    if text is not None:
        check_save(folder, engine.checkpoint, tensors, overwrite)  # Before the minutes that calibration takes.
        tensors = calibrated_tensors(engine, precision, text, progress)
    return save_checkpoint(folder, engine.checkpoint, tensors, progress, engine.threads, overwrite)
