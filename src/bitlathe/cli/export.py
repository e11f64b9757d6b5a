"""The `export` command."""

import os
import sys
from typing import Annotated

import numpy as np
import typer

from bitlathe.checkpoints.open_file import check_unchanged
from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.formats.codec import Array
from bitlathe.frontends.expressions.statements import is_expression


def export(
    subject: options.Subject,
    output: Annotated[str, typer.Option(metavar="PATH", help="build/net gives build/net.o, .h and .weights.")],
    sizes: Annotated[list[str] | None, typer.Option(help="Such as i=16,j=4096,k=4096, or context=2048.")] = None,
    formats: options.Formats = None,
    values: Annotated[list[str] | None, typer.Option(help="An expression's constants, such as B=weight.npy.")] = None,
    weights: options.Weights = None,
    head: options.Head = None,
    activations: options.Activations = None,
    method: options.Method = None,
    target: Annotated[str | None, typer.Option(help="Any CPU by name. Default: this machine.")] = None,
    threads: Annotated[int | None, typer.Option(help="The number to schedule for. Default: this machine's.")] = None,
) -> None:
    """Write an object file, a C header and a weights file, which need no Python."""
    from bitlathe.exporting import subjects  # The other commands start faster without these.
    from bitlathe.exporting.export import cpu_for, write_export

    cpu, given = cpu_for(target, threads), options.parse_sizes(sizes)
    with Status() as status:
        if is_expression(subject):
            if weights or head or activations or method:
                raise BitlatheError("--weights, --head, --activations and --method are for a model. Use --formats.")
            arrays = {
                name: _load(file) for name, file in options.assignments("--values", values, "B=weight.npy").items()
            }
            exported = subjects.of_expression(subject, given, options.formats_of(formats), arrays)
        elif formats or values or given.keys() - {"context"}:
            raise BitlatheError("a model takes no --formats or --values, and its one size is context. Use --weights.")
        else:
            precision = options.precision_of(weights, head, activations, method)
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
