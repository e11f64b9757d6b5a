"""Time Bitlathe beside its peers, and print a Markdown table. Run nothing else meanwhile."""

import argparse
import json
import os
from pathlib import Path

from limits import probes
from matmul import compare_matmuls
from method import in_turn, rate_of
from models import compare_context, compare_model
from networks import NETWORKS, compare_compiling, compare_networks
from startup import measure_startup

from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.host import find_cpu

PARTS = ("limits", "model", "context", "matmul", "startup", "networks", "compiling")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="int4_g32")
    parser.add_argument("--gguf", help="the same model in the same kind of format, for llama-bench")
    parser.add_argument(
        "--llama-bench",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="a llama-bench binary, with any flags of its own; may be repeated",
    )
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--target")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if arguments.llama_bench and not arguments.gguf:
        parser.error("--llama-bench needs --gguf")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    target, threads, rounds = find_cpu(arguments.target), thread_count(arguments.threads), arguments.rounds
    os.environ["BITLATHE_THREADS"] = str(threads)
    results: dict[str, dict[str, float]] = {}
    if "limits" in arguments.only:
        rates = in_turn({probe.name: rate_of(probe.run, probe.work) for probe in probes(target, threads)}, rounds)
        results |= {name: {"Bitlathe": rate} for name, rate in rates.items()}
    if "model" in arguments.only:
        engine = Engine(arguments.model, Precision.parse(arguments.weights, None, None), arguments.target)
        results |= compare_model(engine, dict(arguments.llama_bench), arguments.gguf, rounds)
        results["packed weights, MB"] = {"Bitlathe": engine.load().runner.weight_bytes / 1e6}
    if "context" in arguments.only:
        engine = Engine(
            arguments.gguf or arguments.model,
            Precision.parse(None if arguments.gguf else arguments.weights, None, None),
            arguments.target,
        )
        results |= compare_context(engine, dict(arguments.llama_bench), arguments.gguf, rounds)
    if "matmul" in arguments.only:
        results |= compare_matmuls(arguments.target, threads, rounds)
    if "startup" in arguments.only:
        command = [arguments.model, "What is the capital of France?", "--weights", arguments.weights]
        results |= measure_startup([*command, "--target", target.name], rounds)
    if "networks" in arguments.only:
        results |= compare_networks(arguments.networks, threads, rounds)
    if "compiling" in arguments.only:
        results |= compare_compiling(arguments.networks, threads)

    print(f"{target.name}, {threads} threads, median of {rounds}\n")
    print("| Work | Bitlathe | Peers (our ratio) |\n|---|---|---|")
    for name, sides in results.items():
        ours = sides["Bitlathe"]
        peers = (f"{peer} {rate:.4g} ({ours / rate:.2f}x)" for peer, rate in sides.items() if peer != "Bitlathe")
        print(f"| {name} | {ours:.4g} | {', '.join(peers)} |")
    if arguments.json:
        arguments.json.write_text(json.dumps({"target": target.name, "threads": threads, "results": results}, indent=2))


if __name__ == "__main__":
    try:
        main()
    except BitlatheError as error:
        raise SystemExit(f"error: {error}") from None
