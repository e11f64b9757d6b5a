"""The commands. Answers go to standard output; progress and rates go to standard error."""

import statistics
from importlib.metadata import version
from typing import Annotated

import typer

from bitlathe.cli.explain import explain
from bitlathe.cli.export import export
from bitlathe.cli.options import Activations, Cache, Head, Method, Model, TargetName, Threads, Weights, precision_of
from bitlathe.cli.quantize import evaluate, quantize
from bitlathe.cli.run import run
from bitlathe.cli.serve import serve
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.formats.names import KNOWN_NAMES
from bitlathe.llm.engine import Engine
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


app.command()(run)
app.command()(serve)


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
    cache: Cache = None,
) -> None:
    """Measure tokens per second, for a prompt and for decoding."""
    with Status() as status:
        engine = Engine(model, precision_of(weights, head, activations, method, cache), target, threads, status)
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
