"""The `eval` command."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.corpus import first_windows
from bitlathe.llm.engine import Engine
from bitlathe.llm.evaluation import Evaluation
from bitlathe.llm.precision import Precision
from bitlathe.progress import Progress
from bitlathe.report import quality


def evaluate(
    model: options.Model,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to predict.")],
    weights: Annotated[list[str] | None, typer.Option(help="One format or a list, such as int4_g32,nf4.")] = None,
    head: options.Head = None,
    activations: options.Activations = None,
    method: options.Method = None,
    calibrate: options.Calibrate = None,
    reference: Annotated[str | None, typer.Option(help="The unquantised model. Default: MODEL as stored.")] = None,
    windows: Annotated[int, typer.Option(min=1, help="The most windows to score, from the text's start.")] = 8,
    window_tokens: Annotated[int, typer.Option(min=4, help="The length of a window.")] = 512,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Plot to a .png, .svg or .pdf file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    target: options.TargetName = None,
    threads: options.Threads = None,
    cache: options.Cache = None,
) -> None:
    """Measure perplexity and the distance from the unquantised model, beside size and speed."""
    from bitlathe.llm.calibration.quantize import check_request  # The other commands start faster without it.

    choices = options.split_weights(weights) or [[]] * bool(reference or head or activations or cache)
    precisions = {
        ",".join(items) or model: options.precision_of(items, head, activations, method, cache) for items in choices
    }
    for precision in precisions.values() or [Precision()]:
        check_request(precision, calibrate)
    if plot is not None:
        if not precisions:
            raise BitlatheError("--plot has nothing to compare. Give --weights or --reference.")
        quality.check_plot(plot)

    with Status() as status:
        engine, original = (Engine(each, Precision(), target, threads, status) for each in (model, reference or model))
        tokens = first_windows(engine, text, window_tokens, windows)
        same_size = original.geometry.vocabulary == engine.geometry.vocabulary
        if reference and not (same_size and first_windows(original, text, window_tokens, windows) == tokens):
            raise BitlatheError(f"{reference} and {model} differ in their tokens. Name the model's own original.")
        for precision in precisions.values():
            engine.network(precision)  # Refuses a pattern that matches nothing, before the slow work.
        with tempfile.TemporaryFile() as scratch:
            evaluation = Evaluation(tokens, scratch, status)
            stored = original.checkpoint.tensors.main_format()
            as_stored = options.precision_of(None, None, activations if stored and stored.is_scaled else None)
            scores = [evaluation.score(f"{stored}, as stored", original.batcher(as_stored))]
            for name, precision in precisions.items():
                with batcher_of(model, engine, precision, calibrate, status) as batcher:
                    scores.append(evaluation.score(name, batcher))

    print(json.dumps([*map(dataclasses.asdict, scores)], indent=2) if as_json else quality.table(scores), flush=True)
    if stored and stored.is_scaled:
        print("note: the first row is quantised itself. Name the original with --reference.", file=sys.stderr)
    if plot is not None:
        quality.plot(scores, plot)
        print(f"wrote {plot}", file=sys.stderr)


@contextmanager
def batcher_of(
    model: str, engine: Engine, precision: Precision, text: Path | None, progress: Progress
) -> Iterator[Batcher]:
    """The batcher to score. A calibrated model is saved and loaded again, so that it is what `quantize` would write."""
    from bitlathe.llm.calibration.quantize import save_quantised  # The other commands start faster without it.

    if text is None:
        yield engine.batcher(precision)
        return
    with tempfile.TemporaryDirectory() as parent:
        on_host = Engine(model, precision, None, engine.threads, progress)
        save_quantised(on_host, precision, folder := f"{parent}/model", progress, text)
        saved = dataclasses.replace(precision, weights=None, head=None, patterns=())
        yield Engine(folder, saved, engine.target, engine.threads, progress).load()
