"""The speed of models that `quantize --bits` made, beside their original in int4_g32. Run nothing else meanwhile."""

import argparse
import statistics
from functools import partial
from pathlib import Path

from method import Rate, each_round, print_table
from models import DECODE_TOKENS, PROMPT_TOKENS

from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.timing import decode_rate, prompt_rate, streamed_bytes

BASE = "int4_g32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    batchers = {BASE: Engine(arguments.original, Precision.parse(BASE, method="nearest")).load()}
    batchers |= {Path(folder).name: Engine(folder, Precision()).load() for folder in arguments.folders}

    def ratios(sides: dict[str, Rate]) -> dict[str, float]:
        """Medians of ratios that were taken moments apart."""
        rates = each_round(sides, arguments.rounds)
        return {
            name: statistics.median(a / b for a, b in zip(own, rates[BASE], strict=True)) for name, own in rates.items()
        }

    prompts = ratios({name: partial(prompt_rate, each, PROMPT_TOKENS) for name, each in batchers.items()})
    decodes = ratios({name: partial(decode_rate, each, DECODE_TOKENS // 4) for name, each in batchers.items()})
    shares = {name: streamed_bytes(each) / streamed_bytes(batchers[BASE]) for name, each in batchers.items()}
    figures = {name: (prompts[name], decodes[name], decodes[name] * shares[name]) for name in batchers}
    rows = [[name, *(f"{figure:.2f}" for figure in own)] for name, own in figures.items()]
    print_table(["Model", "Prompt", "Tokens a second", "Bytes a second"], rows)


if __name__ == "__main__":
    main()
