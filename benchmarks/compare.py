"""Time Bitlathe beside its peers, and print a Markdown table. Run nothing else meanwhile."""

import argparse
import json
import os
from pathlib import Path

from limits import probes
from matmul import compare_bf16, compare_calls, compare_f32, compare_int4
from method import OURS, Results, in_turn, print_table, rate_of
from models import check_answer, compare_contention, compare_context, compare_long_prompt, compare_model
from networks import NETWORKS, compare_compiling, compare_networks
from startup import measure_startup

from bitlathe.errors import BitlatheError
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.host import find_cpu

OF_MODELS = {"long-prompt": compare_long_prompt, "context": compare_context, "contention": compare_contention}
OF_PRODUCTS = {"int4": compare_int4, "f32": compare_f32, "bf16": compare_bf16, "calls": compare_calls}
PARTS = ("limits", "model", *OF_MODELS, *OF_PRODUCTS, "startup", "networks", "compiling")
QUESTION = "What is the capital of France?"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="int4_g32")
    parser.add_argument("--gguf", nargs="+", help="files that every side runs as they are, in the place of --model")
    parser.add_argument(
        "--llama-bench",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="a llama-bench binary, with any flags of its own; may be repeated",
    )
    parser.add_argument("--llama-simple", help="that example of llama.cpp's, for `startup`")
    parser.add_argument("--also", nargs="+", default=[], help="other models that we run in the rounds of `model`")
    parser.add_argument("--random", action="store_true", help="the weights are random, so no answer is checked")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--target")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if (arguments.llama_bench or arguments.llama_simple) and not arguments.gguf:
        parser.error("a peer needs --gguf")
    return arguments


def row(name: str, sides: dict[str, float]) -> list[str]:
    peers = (f"{peer} {rate:.4g} ({sides[OURS] / rate:.2f}x)" for peer, rate in sides.items() if peer != OURS)
    return [name, f"{sides[OURS]:.4g}", ", ".join(peers)]


def main() -> None:
    arguments = parse_arguments()
    target, threads, rounds = find_cpu(arguments.target), thread_count(arguments.threads), arguments.rounds
    os.environ["BITLATHE_THREADS"] = str(threads)
    results: Results = {}
    if "limits" in arguments.only:
        rates = in_turn({probe.name: rate_of(probe.run, probe.work) for probe in probes(target, threads)}, rounds)
        results |= {name: {OURS: rate} for name, rate in rates.items()}
    for model in (arguments.gguf or [arguments.model]) if {"model", *OF_MODELS} & {*arguments.only} else ():
        engine = Engine(model, Precision.parse(None if arguments.gguf else arguments.weights), arguments.target)
        others = [Engine(other, Precision(), arguments.target) for other in arguments.also]
        for each in () if arguments.random else (engine, *others):
            check_answer(each)
        if "model" in arguments.only:
            results |= compare_model(engine, model, dict(arguments.llama_bench), rounds, *others)
        for compare in (compare for part, compare in OF_MODELS.items() if part in arguments.only):
            results |= compare(engine, model, dict(arguments.llama_bench), rounds)
    for time_products in (each for part, each in OF_PRODUCTS.items() if part in arguments.only):
        results |= time_products(arguments.target, threads, rounds)
    if "startup" in arguments.only:
        model, *options = arguments.gguf[:1] if arguments.gguf else (arguments.model, "--weights", arguments.weights)
        peer = None
        if arguments.llama_simple:
            prompt = Engine(model, Precision()).tokenizer.template.render([{"role": "user", "content": QUESTION}])
            peer = [arguments.llama_simple, "-m", model, "-n", "1", prompt]
        results |= measure_startup([model, QUESTION, *options, "--target", target.name], rounds, peer)
    if "networks" in arguments.only:
        results |= compare_networks(arguments.networks, threads, rounds)
    if "compiling" in arguments.only:
        results |= compare_compiling(arguments.networks, threads)

    print(f"{target.name}, {threads} threads, median of {rounds}\n")
    print_table(["Work", OURS, "Peers (our ratio)"], [row(name, sides) for name, sides in results.items()])
    if arguments.json:
        arguments.json.write_text(json.dumps({"target": target.name, "threads": threads, "results": results}, indent=2))


if __name__ == "__main__":
    try:
        main()
    except BitlatheError as error:
        raise SystemExit(f"error: {error}") from None
