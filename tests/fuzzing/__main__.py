"""`python -m tests.fuzzing 0-999 1234` runs those seeds, and lists each case that fails."""

import argparse
import os
import sys
from collections import Counter

from tests.fuzzing.generate import generate
from tests.fuzzing.run import outcomes


def seeds_in(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def listing(seed):
    try:
        return str(generate(seed))
    except Exception:  # The outcome has the traceback.
        return "The case cannot be built."


def main(argv=None):
    parser = argparse.ArgumentParser(
        "python -m tests.fuzzing", description="Compare compiled graphs with the interpreter."
    )
    parser.add_argument("seeds", nargs="+", type=seeds_in, help="such as 7 or 0-999")
    parser.add_argument("--verbose", action="store_true", help="give every case's outcome and time")
    arguments = parser.parse_args(argv)
    os.environ["BITLATHE_CACHE_GB"] = "0"  # Random kernels would only push useful ones out.
    seeds, counts = [seed for some in arguments.seeds for seed in some], Counter()
    for outcome in outcomes(seeds):
        counts[outcome.kind] += 1
        if outcome.detail or arguments.verbose:
            print(f"== {outcome.seed} {outcome.kind} in {outcome.seconds:.2f} s", flush=True)
        if outcome.detail:
            print(outcome.detail, listing(outcome.seed) if outcome.is_fault else "", sep="\n", flush=True)
    print(f"{len(seeds)} cases:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(bool(counts["failed"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
