"""The `export` command."""

import os
import sys
from typing import Annotated

import numpy as np
import typer

from bitlathe.checkpoints.open_file import check_unchanged
from bitlathe.cli.options import (
    Activations,
    Formats,
    Head,
    Method,
    Weights,
    assignments,
    formats_of,
    parse_sizes,
    precision_of,
)
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.formats.codec import Array
from bitlathe.frontends.expressions.statements import is_expression


def export(
    subject: Annotated[str, typer.Argument(help='Such as "C[i,j] += A[i,k] * B[j,k]", or a model\'s name or folder.')],
    output: Annotated[str, typer.Option(metavar="PATH", help="build/net gives build/net.o, .h and .weights.")],
    sizes: Annotated[list[str] | None, typer.Option(help="Such as i=16,j=4096,k=4096, or context=2048.")] = None,
    formats: Formats = None,
    values: Annotated[list[str] | None, typer.Option(help="An expression's constants, such as B=weight.npy.")] = None,
    weights: Weights = None,
    head: Head = None,
    activations: Activations = None,
    method: Method = None,
    target: Annotated[str | None, typer.Option(help="Any CPU by name. Default: this machine.")] = None,
    threads: Annotated[int | None, typer.Option(help="The number to schedule for. Default: this machine's.")] = None,
) -> None:
    """Write an object file, a C header and a weights file, which need no Python."""
    from bitlathe.exporting import subjects  # The other commands start faster without these.
    from bitlathe.exporting.export import cpu_for, write_export

    cpu, given = cpu_for(target, threads), parse_sizes(sizes)
    with Status() as status:
        if is_expression(subject):
            if weights or head or activations or method:
                raise BitlatheError("--weights, --head, --activations and --method are for a model. Use --formats.")
            arrays = {name: _load(file) for name, file in assignments("--values", values, "B=weight.npy").items()}
            exported = subjects.of_expression(subject, given, formats_of(formats), arrays)
        elif formats or values or given.keys() - {"context"}:
            raise BitlatheError("a model takes no --formats or --values, and its one size is context. Use --weights.")
        else:
            precision = precision_of(weights, head, activations, method)
            exported = subjects.of_model(subject, given.get("context"), precision, cpu, status)
        files = write_export(exported, output, cpu, status)
    print(f"wrote {', '.join(map(str, files))} for {cpu.name}", file=sys.stderr)


def _load(file: str) -> Array:
    try:
        with open(file, "rb") as opened:
            before = os.fstat(opened.fileno())
            array = np.lib.format.read_array(opened)
            after = os.fstat(opened.fileno())
    except OSError as error:
        raise BitlatheError(f"cannot read {file}: {error.strerror}. Check the path in --values.") from error
    except ValueError as error:
        raise BitlatheError(f"{file} is not one array of numbers ({error}). Write it with numpy.save.") from error
    check_unchanged(file, before, after)
    return array
