"""Decoding with drafts, over plain decoding of the same tokens. Each prompt is a round."""

import argparse
import colorsys
import inspect
import re
import shlex
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from method import print_table
from models import llama_bench

from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.speculation.drafter import Drafter
from bitlathe.llm.speculation.sources import Drafting
from bitlathe.llm.timing import answer_rate

CHATS: Final = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "Give me a recipe for lentil soup.",
    "Write a Python function that checks whether a string is a palindrome.",
    "What were the main causes of the First World War?",
    "Write an email to my landlord about a broken heater.",
    "Explain compound interest to a ten-year-old.",
    "Plan a three-day trip to Lisbon.",
    "A train goes 120 km in 90 minutes. What is its speed? Show your steps.",
    "Write a poem about autumn rain.",
    "What is the difference between a virus and a bacterium?",
    "How do I prepare for a job interview?",
    "Write an SQL query that finds the five best customers by total spending, and explain it.",
    "Should cities ban cars from their centres? Give arguments for both sides.",
    "My laptop will not connect to wifi. What can I try?",
    "Describe the plot of Hamlet.",
    "Suggest ten names for a bakery, with a reason for each.",
    "How does a bicycle stay upright?",
    "Make me a weekly plan to start running.",
    "What is free will, and do we have it?",
)
_EDITS: Final[dict[Callable[..., object], str]] = {
    statistics.median_low: "Rename the parameter data to items",
    colorsys.rgb_to_hls: "Rename maxc to largest and minc to smallest",
    colorsys.hsv_to_rgb: "Add type hints",
    colorsys.rgb_to_hsv: "Add a docstring",
    colorsys.yiq_to_rgb: "Rename the function to from_yiq",
    colorsys.hls_to_rgb: "Rename m1 to low and m2 to high",
    inspect.cleandoc: "Rename margin to common",
}
_ROUNDS, _ARTICLE_CHARACTERS = 7, 1200


def tasks(text: str) -> dict[str, tuple[list[str], float]]:
    """The prompts and the temperature of each kind of work. Sampled text is the hardest to guess."""
    paragraphs = [line.strip() for line in text.splitlines() if len(line) > _ARTICLE_CHARACTERS * 2 // 3]
    articles = paragraphs[:: max(len(paragraphs) // _ROUNDS, 1)][:_ROUNDS]
    edits = (
        f"{how} in this code, and give all of it.\n\n```python\n{inspect.getsource(f)}```" for f, how in _EDITS.items()
    )
    return {
        "chat": ([*CHATS], 0),
        "sampled chat": ([*CHATS[:_ROUNDS]], 1),
        "summaries": ([f"{article[:_ARTICLE_CHARACTERS]}\n\nSummarise this text." for article in articles], 0),
        "code edits": ([*edits], 0),
    }


def rates(engine: Engine, sides: dict[str, Drafter | None], prompt: str, sampling: Sampling) -> Iterator[float]:
    batcher, texts = engine.load(), set()
    tokens = engine.tokenizer.encode_chat([{"role": "user", "content": prompt}])
    for batcher.drafter in sides.values():
        yield answer_rate(batcher, sequence := batcher.continuation(tokens, sampling, engine.end_tokens))
        texts.add(tuple(sequence.tokens))
    if len(texts) > 1:
        raise SystemExit(f"a draft changed the answer to {prompt!r}")


def peer_rate(command: str, prompt: str, tokens: int) -> float:
    """By llama-bench, which takes no prompt, or by one of llama.cpp's speculative examples."""
    if "llama-bench" in command:
        return llama_bench([*shlex.split(command), "-p", "0", "-n", str(tokens // 2)])
    words = [*shlex.split(command), "-p", prompt, "-n", str(tokens)]
    log = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"decoded .* speed: *([0-9.]+)", log)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True, help="a smaller model")
    parser.add_argument("--text", type=Path, required=True, help="a file with long paragraphs, to summarise")
    parser.add_argument("--only", nargs="+", help="kinds of work")
    parser.add_argument("--prompts", type=int, help="the most of each kind")
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--tokens", type=int, default=128)
    arguments, rows = parser.parse_args(), []
    engine = Engine(arguments.model, Precision(), drafting=Drafting(arguments.draft))
    with_model = engine.load().drafter
    assert with_model
    sides = {
        "plain": None,
        "lookup": Drafter(with_model.cost, engine.geometry.vocabulary, None, False),
        "model": with_model,
    }
    list(rates(engine, sides, "Count to five.", Sampling(8, 1, seed=0)))  # It compiles the sampler.
    peers = dict(arguments.peer)

    def one_round(prompt: str, sampling: Sampling) -> list[float]:
        text = engine.tokenizer.template.render([{"role": "user", "content": prompt}])
        return [
            *rates(engine, sides, prompt, sampling),
            *(peer_rate(c, text, arguments.tokens) for c in peers.values()),
        ]

    for kind, (prompts, temperature) in tasks(arguments.text.read_text()).items():
        if kind in (arguments.only or [kind]):
            sampling = Sampling(arguments.tokens, temperature, seed=0)
            rounds = [one_round(prompt, sampling) for prompt in prompts[: arguments.prompts]]
            for side, name in enumerate((*sides, *peers)):
                ratios = [own[side] / own[0] for own in rounds]
                spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                behind = statistics.median(own[len(sides) - 1] / own[side] for own in rounds)
                rows.append(
                    [kind, name, f"{statistics.median(own[side] for own in rounds):.1f}", spread, f"{behind:.2f}"]
                )
    print_table(["Work", "Side", "Tokens a second", "Over our plain", "Ours with the model, over it"], rows)


if __name__ == "__main__":
    main()
