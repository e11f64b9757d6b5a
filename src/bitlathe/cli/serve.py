"""The `serve` command."""

import ipaddress
import sys
from typing import Annotated

import typer

from bitlathe.cli import options
from bitlathe.cli.status import Status
from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import DEFAULT_LIMITS, Limits
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.server.access import Access
from bitlathe.llm.speculation.sources import Drafting


def serve(
    model: options.Model,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="BITLATHE_API_KEY", help="What clients must send.")] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name for this server, such as a proxy's, or '*'.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="A web site that may call it (CORS), or '*'.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model. Default: MODEL.")] = None,
    sequences: Annotated[int, typer.Option(min=1, help="The most that run at once.")] = DEFAULT_LIMITS.sequences,
    queue: Annotated[int, typer.Option(min=0, help="The most that wait, beyond those.")] = 256,
    step_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in a step. Default: by the model and the machine.")
    ] = None,
    body_bytes: Annotated[str, typer.Option(help="The largest request.")] = "1MiB",
    weights: options.Weights = None,
    head: options.Head = None,
    activations: options.Activations = None,
    method: options.Method = None,
    target: options.TargetName = None,
    threads: options.Threads = None,
    cache: options.Cache = None,
    cache_bytes: options.CacheBytes = None,
    draft: options.Draft = None,
) -> None:
    """Serve a model over HTTP, with OpenAI's interface."""
    try:
        from bitlathe.llm.server.listen import Server, listen
        from bitlathe.llm.server.service import Service
    except ModuleNotFoundError as error:
        remedy = 'In Bitlathe\'s source folder, run: pip install ".[serve]"'
        raise BitlatheError(f"`serve` needs {error.name}. {remedy}") from error
    own_name = [host] if host and ":" not in host else []
    access = Access(api_key, [*own_name, *(allow_host or ())], allow_origin or ())
    if (most_bytes := options.parse_bytes(body_bytes, "--body-bytes")) <= 0:
        raise BitlatheError(f"--body-bytes is {body_bytes}, which would refuse every request. Use more, such as 1MiB.")
    precision = options.precision_of(weights, head, activations, method, cache)
    limits = Limits(options.cache_bytes_of(cache_bytes), step_tokens, sequences)

    with listen(host, port) as listener:  # First, so that a port in use is known at once.
        with Status() as status:
            engine = Engine(model, precision, target, threads, status, limits, Drafting(draft))
            # A damaged tokenizer shows now, and no client waits for the sampler to be compiled.
            list(engine.stream(engine.replies(["a"], Sampling(1, temperature=1))))
            service = Service(engine, name or model, queue)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            print("warning: other machines can use this server, and it has no --api-key.", file=sys.stderr)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        print(f"serving {service.name} at {url}", file=sys.stderr, flush=True)
        Server(service, access, most_bytes).run([listener])
