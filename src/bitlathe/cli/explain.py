"""The `explain` command."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from bitlathe.checkpoints.atomic import is_of_another_kind
from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError


def explain(
    subject: options.Subject,
    sizes: Annotated[
        list[str] | None, typer.Option(help="Such as i=16,j=4096,k=4096, or tokens=1,context=512.")
    ] = None,
    formats: options.Formats = None,
    weights: options.Weights = None,
    head: options.Head = None,
    activations: options.Activations = None,
    target: Annotated[
        str | None, typer.Option(help="Any CPU or GPU by name, or gemmini. Default: this machine.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="BYTES", help="A machine with one scratchpad of this size.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with charts.")] = None,
    emit: Annotated[str | None, typer.Option(metavar="ir|llvm|asm", help="Print the kernels' code.")] = None,
    cache: options.Cache = None,
) -> None:
    """Show each kernel's schedule, and its traffic beside the least possible."""
    from bitlathe.report.explain import explained  # The other commands start faster without it.

    if emit is not None and as_json:
        raise BitlatheError("--json and --emit would both print. Choose one.")
    with Status() as status:
        explanation = explained(
            subject,
            options.parse_sizes(sizes),
            options.formats_of(formats),
            options.precision_of(weights, head, activations, cache=cache),
            target,
            None if memory is None else options.parse_bytes(memory),
            status,
        )
        status("Compiling" if emit else "Writing", 0, 0)
        code = None if emit is None else explanation.emit(emit)
    if html is not None:
        try:
            if is_of_another_kind(html, (b"<!doctype html", b"<html")):
                raise BitlatheError(f"{html} exists, and is not a web page. Give --html another path.")
            html.write_text(explanation.to_html(), encoding="utf-8")
        except OSError as error:
            raise BitlatheError(f"cannot write {html}: {error.strerror}. Give --html another path.") from error
        print(f"wrote {html}", file=sys.stderr)
    if as_json:
        print(json.dumps(explanation.to_dict(), indent=2))
    elif code is not None or html is None:
        print(code or explanation)
