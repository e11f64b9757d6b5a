"""The commands. Answers go to standard output; progress and rates go to standard error."""

import typer

from bitlathe.cli.bench import bench
from bitlathe.cli.evaluate import evaluate
from bitlathe.cli.explain import explain
from bitlathe.cli.export import export
from bitlathe.cli.info import info
from bitlathe.cli.quantize import quantize
from bitlathe.cli.run import run
from bitlathe.cli.serve import serve

app = typer.Typer(
    help="A hardware-aware tensor compiler for low-precision deep learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(run)
app.command()(serve)
app.command()(bench)
app.command()(quantize)
app.command("eval")(evaluate)
app.command()(explain)
app.command()(export)
app.command()(info)
