"""PyTorch's own samples for its operators, run through the back end with fallback off.

As a script it takes every sample of every operator that we claim, or as many as it is told, and prints the counts.
"""

import argparse
import random
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from bitlathe.torch.backend import compile_aten
from bitlathe.torch.inspect import traced
from bitlathe.torch.operators import RULES
from bitlathe.torch.options import Options
from bitlathe.torch.partition import partition

DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool
CLAIMED = Path(__file__).with_name("claimed_operators.txt").read_text().split()  # By their names in the database.


@cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


@dataclass
class Tally:
    passed: Counter = field(default_factory=Counter)  # By type.
    refused: Counter = field(default_factory=Counter)  # By reason.
    rules: set = field(default_factory=set)
    failures: list = field(default_factory=list)


def dtypes_of(name):
    return [dtype for dtype in DTYPES if dtype in database()[name].supported_dtypes("cpu")]


def samples_of(name, dtype):
    torch.manual_seed(0)
    return list(database()[name].sample_inputs("cpu", dtype))


def check(name, sample, tally, is_symbolic=False):
    """Values, types, shapes and strides must be eager's."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    # A tensor that occurs twice, or is a view of another, is traced as if it were not.
    tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*given):
        rest = iter(given)
        first, args, kwargs = tree_unflatten([next(rest) if torch.is_tensor(x) else x for x in leaves], structure)
        return [leaf for leaf in tree_leaves(database()[name](first, *args, **kwargs)) if torch.is_tensor(leaf)]

    try:
        module = traced(function, tensors, is_symbolic)
    except Exception:
        tally.refused["PyTorch cannot trace it"] += 1
        return
    parts = partition(module)
    if parts.fallbacks:
        first = parts.fallbacks[0]
        tally.refused[f"{first.operator}: {first.reason}" if "rule" in first.reason else first.reason] += 1
        return
    copied = _copy_views(module, parts.views)
    results = compile_aten(Options(fallback=False), False, module, ())(list(tensors))
    expected = function(*tensors)  # Only now, since it may write to them.
    for result, wanted in zip(results, [*expected, *(expected[at] for at in copied)], strict=True):
        if "empty" in name:  # Its elements are anything.
            wanted.zero_()
        torch.testing.assert_close(result, wanted, equal_nan=True, **_tolerance(name, wanted))
    for result, wanted in zip(results, expected, strict=False):
        assert _strides(result) == _strides(wanted), f"strides {result.stride()}, not {wanted.stride()}"
    tally.passed[tensors[0].dtype if tensors else expected[0].dtype] += 1
    tally.rules.update(node.target for node in module.graph.nodes)


def _copy_views(module, views):
    """A view that is returned is PyTorch's. Returning its copy too puts our rule for it to the test."""
    output = module.graph.output_node()
    results = list(output.args[0])
    positions = [at for at, node in enumerate(results) if node in views]
    with module.graph.inserting_before(output):
        for at in positions:
            results.append(module.graph.call_function(torch.ops.aten.clone.default, (results[at],)))
            results[-1].meta["val"] = results[at].meta["val"].clone()
    output.args = (results,)
    return positions


def _strides(x):
    return [stride for stride, extent in zip(x.stride(), x.shape, strict=True) if extent > 1 and x.numel()]


def _tolerance(name, wanted):
    return {}


def run(names, most_samples=None, most_of_others=None, seed=0, varied=False):
    """`most_of_others` limits the samples of each type but an operator's first. If `varied`, each sample has symbolic
    sizes or gaps between its elements."""
    tally, chooser = Tally(), random.Random(seed)
    for name in names:
        for position, dtype in enumerate(dtypes_of(name)):
            most = most_of_others if position and most_of_others is not None else most_samples
            samples = list(enumerate(samples_of(name, dtype))) if most != 0 else []
            for number, sample in samples if most is None else chooser.sample(samples, min(most, len(samples))):
                is_symbolic = varied and chooser.random() < 0.6
                try:
                    with warnings.catch_warnings(action="ignore"):
                        check(
                            name, sample.noncontiguous() if varied and not is_symbolic else sample, tally, is_symbolic
                        )
                except Exception as error:
                    tally.failures.append(
                        f"{name}, {dtype}, sample {number}: {type(error).__name__}: {' '.join(str(error).split())}"
                    )
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CLAIMED)
    parser.add_argument("--samples", type=int, help="at most so many of each operator and type")
    parser.add_argument("--others", type=int, help="at most so many of each type but an operator's first")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--varied", action="store_true", help="with symbolic sizes, or gaps between elements")
    given = parser.parse_args()
    tally = run(given.names, given.samples, given.others, given.seed, given.varied)
    print(*tally.failures, sep="\n")
    print(f"{len(given.names)} operators: {tally.passed.total()} samples passed, {len(tally.failures)} failed")
    print("passed:", *(f"{count} {dtype}" for dtype, count in tally.passed.most_common()), sep="\n  ")
    print("left to PyTorch:", *(f"{count} {reason}" for reason, count in tally.refused.most_common()), sep="\n  ")
    print("rules that no sample reached:", *sorted(map(str, RULES.keys() - tally.rules)))
    raise SystemExit(bool(tally.failures))


if __name__ == "__main__":
    main()
