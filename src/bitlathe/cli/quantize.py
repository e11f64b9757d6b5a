"""The `quantize` command."""

import sys
from typing import Annotated

import typer

from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.quantisers.encoder import checked_method


def quantize(
    model: options.Model,
    output: Annotated[str, typer.Option(metavar="FOLDER", help="A new folder, or a saved model to replace.")],
    bits: Annotated[
        float | None, typer.Option(help="Find the best model with so many bits a weight on average, such as 3.5.")
    ] = None,
    weights: options.Weights = None,
    head: options.Head = None,
    method: options.Method = None,
    calibrate: options.Calibrate = None,
    target: Annotated[
        str | None, typer.Option(help="The machine whose memory --bits must keep up with. Default: this one.")
    ] = None,
    threads: options.Threads = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace even the model being read, or files of it that you edited.")
    ] = False,
) -> None:
    """Save a model at a size or in other formats, as safetensors that any machine can load."""
    from bitlathe.llm.calibration.quantize import quantize_model  # The other commands start faster without it.

    with Status() as status:
        size = quantize_model(
            model,
            output,
            bits=bits,
            weights=options.by_pattern("--weights", weights),
            head=head and options.named_or_declared(head),
            calibrate=calibrate,
            method=checked_method(method),
            target=target,
            threads=threads,
            overwrite=overwrite,
            progress=status,
        )
    print(f"wrote {output}: {size / 1e6:.1f} MB of weights", file=sys.stderr)
