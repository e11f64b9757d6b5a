"""The `quantize` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bitlathe.checkpoints.files import read_user_text
from bitlathe.checkpoints.saved import check_destination, save_checkpoint
from bitlathe.cli.options import Calibrate, Head, Method, Model, Threads, Weights, precision_of
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.llm.calibration import calibrated_tensors
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.weights import wanted_tensors
from bitlathe.progress import Progress


def quantize(
    model: Model,
    output: Annotated[str, typer.Option(metavar="FOLDER", help="A new folder, or a saved model to replace.")],
    weights: Weights = None,
    head: Head = None,
    method: Method = None,
    calibrate: Calibrate = None,
    threads: Threads = None,
) -> None:
    """Save a model in other formats, as safetensors that any machine can load."""
    precision = precision_of(weights, head, "f32", method)  # Activations are no part of a saved model.
    check_destination(output)
    check_calibration(calibrate, precision)
    with Status() as status:
        size = save_quantised(Engine(model, precision, None, threads, status), precision, calibrate, output, status)
    print(f"wrote {output}: {size / 1e6:.1f} MB of weights", file=sys.stderr)


def check_calibration(text: Path | None, precision: Precision) -> None:
    if text is not None:
        if not (precision.weights or precision.patterns or precision.head):
            raise BitlatheError("--calibrate has nothing to quantise. Give --weights too.")
        read_user_text(text)


def save_quantised(engine: Engine, precision: Precision, text: Path | None, folder: str, progress: Progress) -> int:
    if text is None:
        tensors = wanted_tensors(engine.network(precision)[0])
    else:
        tensors = calibrated_tensors(engine, precision, text, progress)
    return save_checkpoint(folder, engine.checkpoint, tensors, progress, engine.threads)
