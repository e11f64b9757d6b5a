"""The `bench` command."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.speculation.sources import NONE, Drafting
from bitlathe.llm.timing import answer_rate, decode_rate, prompt_rate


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
    draft: Annotated[str, typer.Option(help="Also time an answer with drafts by: lookup, or a smaller model.")] = NONE,
    text: Annotated[str, typer.Option(help="The question for that answer.")] = "Explain how a rainbow forms.",
) -> None:
    """Measure tokens per second, for a prompt and for plain decoding."""
    with Status() as status:
        precision = options.precision_of(weights, head, activations, method, cache)
        engine = Engine(model, precision, target, threads, status, drafting=Drafting(draft))
        if (longest := max(prompt_tokens, decode_tokens)) > engine.geometry.context:
            raise BitlatheError(
                f"{longest} tokens do not fit the model's context of {engine.geometry.context}. "
                "Lower --prompt-tokens or --decode-tokens."
            )
        batcher = engine.load()
        lines = [
            f"{batcher.runner.weight_bytes / 1e6:.1f} MB of weights, {engine.target.name}, {engine.threads} threads"
        ]
        measures: dict[str, Callable[[], float]] = {
            f"prompt of {prompt_tokens}": partial(prompt_rate, batcher, prompt_tokens),
            f"decode of {decode_tokens}": partial(decode_rate, batcher, decode_tokens),
        }
        if draft != NONE:  # Random tokens are followed by repetitions, which would flatter any draft.
            tokenizer, messages = engine.tokenizer, [{"role": "user", "content": text}]
            prompt = tokenizer.encode_chat(messages) if tokenizer.template.exists else tokenizer.encode(text)
            start = partial(
                batcher.continuation, engine.checked_tokens(prompt), Sampling(decode_tokens), engine.end_tokens
            )
            measures["answer with drafts"] = lambda: answer_rate(batcher, start())
        for name, measure in measures.items():
            rates = []
            for done in range(repeat + 1):  # The first run warms up.
                status(f"Timing {name}", done, repeat + 1)
                rates.append(measure())
            spread = f"{min(rates[1:]):.1f} to {max(rates[1:]):.1f}"
            lines.append(f"{name}: {statistics.median(rates[1:]):.1f} tokens/s ({spread})")
    print("\n".join(lines))
