"""The `bench` command."""

import statistics
from typing import Annotated

import typer

from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine
from bitlathe.llm.timing import decode_rate, prompt_rate


def bench(
    model: options.Model,
    weights: options.Weights = None,
    head: options.Head = None,
    activations: options.Activations = None,
    method: options.Method = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt to time.")] = 512,
    decode_tokens: Annotated[int, typer.Option(min=1, help="The number of decode steps to time.")] = 128,
    repeat: Annotated[int, typer.Option(min=1, help="Timed runs of each; the median is reported.")] = 5,
    target: options.TargetName = None,
    threads: options.Threads = None,
    cache: options.Cache = None,
) -> None:
    """Measure tokens per second, for a prompt and for decoding."""
    with Status() as status:
        engine = Engine(model, options.precision_of(weights, head, activations, method, cache), target, threads, status)
        if (longest := max(prompt_tokens, decode_tokens)) > engine.geometry.context:
            raise BitlatheError(
                f"{longest} tokens do not fit the model's context of {engine.geometry.context}. "
                "Lower --prompt-tokens or --decode-tokens."
            )
        batcher = engine.load()
        lines = [
            f"{batcher.runner.weight_bytes / 1e6:.1f} MB of weights, {engine.target.name}, {engine.threads} threads"
        ]
        for name, measure, count in (("prompt", prompt_rate, prompt_tokens), ("decode", decode_rate, decode_tokens)):
            rates = []
            for done in range(repeat + 1):  # The first run warms up.
                status(f"Timing {name}", done, repeat + 1)
                rates.append(measure(batcher, count))
            spread = f"{min(rates[1:]):.1f} to {max(rates[1:]):.1f}"
            lines.append(f"{name} of {count}: {statistics.median(rates[1:]):.1f} tokens/s ({spread})")
    print("\n".join(lines))
