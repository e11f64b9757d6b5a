"""The commands. Answers go to standard output; progress and rates go to standard error."""

import io
import statistics
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated

import typer

from bitlathe.cli.explain import explain
from bitlathe.cli.export import export
from bitlathe.cli.options import Activations, Head, Method, Model, TargetName, Threads, Weights, precision_of
from bitlathe.cli.quantize import evaluate, quantize
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.formats.names import KNOWN_NAMES
from bitlathe.llm.engine import Engine
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.timing import decode_rate, prompt_rate
from bitlathe.runtime.cache import cache_folder, cache_limit, cache_usage
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.host import CPUS, EMULATE, describe_target, host, runnable_targets
from bitlathe.targets.nvidia import GPUS

app = typer.Typer(
    help="A hardware-aware tensor compiler for low-precision deep learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def run(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="A question, or with --raw a text to continue.")],
    weights: Weights = None,
    head: Head = None,
    activations: Activations = None,
    method: Method = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that make up this share.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the model's chat template.")] = False,
    target: TargetName = None,
    threads: Threads = None,
) -> None:
    """Answer a prompt, streaming the text."""
    sampling = Sampling(max_tokens, temperature, top_k, top_p, seed, ignore_eos=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with Status() as status:
        engine = Engine(model, precision_of(weights, head, activations, method), target, threads, status)
        tokenizer = engine.tokenizer
        as_chat = not raw and tokenizer.template.exists
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}]) if as_chat else tokenizer.encode(prompt)
        tokens = engine.generate(ids, sampling)
        times = [time.perf_counter()]

        def timed() -> Iterator[int]:
            for token in tokens:
                times.append(time.perf_counter())
                status.close()
                yield token

        for piece in tokenizer.stream(timed()):
            print(piece, end="", flush=True)
    print(flush=True)
    rates = [f"prompt: {len(ids)} tokens, {len(ids) / (times[1] - times[0]):.1f} tokens/s"] if times[1:] else []
    if times[2:]:  # The first token comes with the prompt.
        rates.append(f"decode: {len(times) - 2} tokens, {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s")
    print("; ".join(rates) or "no tokens were asked for", file=sys.stderr)


@app.command()
def bench(
    model: Model,
    weights: Weights = None,
    head: Head = None,
    activations: Activations = None,
    method: Method = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt to time.")] = 512,
    decode_tokens: Annotated[int, typer.Option(min=1, help="The number of decode steps to time.")] = 128,
    repeat: Annotated[int, typer.Option(min=1, help="Timed runs of each; the median is reported.")] = 5,
    target: TargetName = None,
    threads: Threads = None,
) -> None:
    """Measure tokens per second, for a prompt and for decoding."""
    with Status() as status:
        engine = Engine(model, precision_of(weights, head, activations, method), target, threads, status)
        if (longest := max(prompt_tokens, decode_tokens)) > engine.geometry.context:
            raise BitlatheError(
                f"{longest} tokens do not fit the model's context of {engine.geometry.context}. "
                "Lower --prompt-tokens or --decode-tokens."
            )
        runner = engine.load()
        lines = [f"{runner.weight_bytes / 1e6:.1f} MB of weights, {engine.target.name}, {engine.threads} threads"]
        for name, measure, count in (("prompt", prompt_rate, prompt_tokens), ("decode", decode_rate, decode_tokens)):
            rates = []
            for done in range(repeat + 1):  # The first run warms up.
                status(f"Timing {name}", done, repeat + 1)
                rates.append(measure(runner, count))
            spread = f"{min(rates[1:]):.1f} to {max(rates[1:]):.1f}"
            lines.append(f"{name} of {count}: {statistics.median(rates[1:]):.1f} tokens/s ({spread})")
    print("\n".join(lines))


app.command()(quantize)
app.command("eval")(evaluate)
app.command()(explain)
app.command()(export)


def _gpu() -> str:
    try:
        gpu = describe_target("cuda")
    except BitlatheError as error:
        return f"none: {str(error).partition('. ')[0]}"
    return f"cuda ({gpu.name}: {gpu.copies(0)} multiprocessors)"


@app.command()
def info() -> None:
    """Show what Bitlathe knows of this machine."""
    target, family = host(), host().family
    facts = {
        "version": f"{version('bitlathe')}, with llvmlite {version('llvmlite')}",
        "target": f"{target.name} ({family.name}: {family.registers} registers of {8 * family.vector_bytes} bits)",
        "instructions": ", ".join(
            dict.fromkeys(each.name for each in (*family.instructions, *family.tall_instructions))
        ),
        "caches": ", ".join(f"{level.name} {level.capacity >> 10} KiB" for level in target.levels if level.capacity),
        "threads": thread_count(None),
        "other targets": ", ".join(name for name in runnable_targets() if name != target.name),
        "GPU": _gpu(),
        "emulated": f"{EMULATE}NAME, for {', '.join(n for n in (*CPUS, *GPUS) if n not in runnable_targets())}",
        "formats": KNOWN_NAMES,
        "disk cache": f"{cache_folder()} ({cache_usage() / 1e9:.2f} of {cache_limit() / 1e9:g} GB)",
    }
    for name, value in facts.items():
        print(f"{name + ':':<15}{value}")
