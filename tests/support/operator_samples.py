"""PyTorch's own samples for its operators, run through the back end with fallback off.

As a script it takes every sample of every operator that we claim, or as many as it is told, and prints the counts.
"""

import argparse
import gc
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from bitlathe.torch.backend import compile_aten
from bitlathe.torch.inspect import traced
from bitlathe.torch.native import Weights
from bitlathe.torch.operators import RULES
from bitlathe.torch.options import Options
from bitlathe.torch.partition import partition
from tests.support.torch_backend import strides_of

DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool
ALLOWANCES = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 2}
# PyTorch decomposes these before any back end sees them, and its own kernel works in fixed point.
UNLIKE_THEIR_TRACES = {
    ("nn.functional.upsample_bilinear", torch.uint8),
    ("nn.functional.interpolate.bilinear", torch.uint8),
    ("nn.functional.interpolate.bicubic", torch.uint8),
}
CLAIMED = Path(__file__).with_name("claimed_operators.txt").read_text().split()  # By their names in the database.


@cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


@dataclass
class Tally:
    passed: Counter = field(default_factory=Counter)  # By type.
    refused: Counter = field(default_factory=Counter)  # By reason.
    by_accuracy: Counter = field(default_factory=Counter)  # Results that passed only so, by operator.
    rules: set = field(default_factory=set)
    failures: list = field(default_factory=list)


def dtypes_of(name):
    supported = database()[name].supported_dtypes("cpu")
    return [dtype for dtype in DTYPES if dtype in supported and (name, dtype) not in UNLIKE_THEIR_TRACES]


def samples_of(name, dtype):
    with (  # PyTorch's own two walk the stack, for longer than a sample takes to compile.
        patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None),
        patch("torch.manual_seed", torch.default_generator.manual_seed),
    ):
        torch.manual_seed(0)
        return list(database()[name].sample_inputs("cpu", dtype))


def check(name, sample, tally, is_symbolic=False, differentiates=False):
    """Values, types, shapes and strides must be eager's. If it `differentiates`, the results are the gradients."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def forward(*given):
        rest = iter(given)
        first, args, kwargs = tree_unflatten([next(rest) if torch.is_tensor(x) else x for x in leaves], structure)
        return [leaf for leaf in tree_leaves(database()[name](first, *args, **kwargs)) if torch.is_tensor(leaf)]

    def gradients(*given):
        inputs = [x.detach().requires_grad_() if x.is_floating_point() else x for x in given]
        with torch.enable_grad():
            y = forward(*inputs)[0]
            slopes = (torch.arange(y.numel()) % 7 - 3).view(y.shape).to(y.dtype)
            found = torch.autograd.grad(y, [x for x in inputs if x.requires_grad], slopes, allow_unused=True)
        return [each.clone(memory_format=torch.contiguous_format) for each in found if each is not None]

    function = gradients if differentiates else forward
    try:
        module = traced(function, tensors, is_symbolic)
    except Exception:
        return tally.refused.update(["PyTorch cannot trace it"])
    parts = partition(module)
    if parts.fallbacks:
        first = parts.fallbacks[0]
        assert "failed" not in first.reason, first
        return tally.refused.update([f"{first.operator}: {first.reason}" if "rule" in first.reason else first.reason])
    copied, doubles = (
        _copy_views(module, parts.views),
        [x.double() if x.dtype in ALLOWANCES else x.clone() for x in tensors],
    )
    with patch("bitlathe.torch.native.in_pytorch", side_effect=AssertionError("PyTorch was left to do the work")):
        torch.default_generator.manual_seed(42)  # As the database's own wrapper of a random operator does.
        results = compile_aten(Options(fallback=False), module, Weights())(list(tensors))
    expected = function(*tensors)  # Only now, since it may write to them.
    for result, position in zip(results, [*range(len(expected)), *copied], strict=True):
        wanted = expected[position].zero_() if "empty" in name else expected[position]
        try:
            torch.testing.assert_close(result, wanted, equal_nan=True)
        except AssertionError:
            if not _is_as_accurate(result, wanted, function(*doubles)[position]):
                raise
            tally.by_accuracy[name] += 1
    for result, wanted in zip(results, expected, strict=False):
        assert strides_of(result) == strides_of(wanted), f"strides {result.stride()}, not {wanted.stride()}"
    tally.passed[tensors[0].dtype if tensors else expected[0].dtype] += 1
    return tally.rules.update(node.target for node in module.graph.nodes)


def _is_as_accurate(result, eager, exact):
    """Eager rounds elsewhere. From f64's result we may be as far as it is in 16 bits, and twice as far in f32."""
    if eager.dtype not in ALLOWANCES or (result.dtype, result.shape) != (eager.dtype, eager.shape):
        return False
    is_finite = eager.isfinite()
    torch.testing.assert_close(result[~is_finite], eager[~is_finite], equal_nan=True)
    return (result - exact)[is_finite].abs().max() <= ALLOWANCES[eager.dtype] * (eager - exact)[is_finite].abs().max()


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


def run(name, dtype, most, chooser, tally, varied=False, differentiates=False):
    """At most so many samples. If `varied`, each has symbolic sizes, or gaps between its elements."""
    samples = list(enumerate(samples_of(name, dtype)))
    for number, sample in samples if most is None else chooser.sample(samples, min(most, len(samples))):
        has_gaps = varied and chooser.random() < 0.4 and name != "native_group_norm"  # Eager refuses that.
        try:
            with warnings.catch_warnings(action="ignore"):
                check(
                    name, sample.noncontiguous() if has_gaps else sample, tally, varied and not has_gaps, differentiates
                )
        except Exception as error:
            tally.failures.append(f"{name}, {dtype}, sample {number}: {' '.join(repr(error).split())}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CLAIMED)
    parser.add_argument("--samples", type=int, help="at most so many of each operator and type")
    parser.add_argument("--others", type=int, help="at most so many of each type but an operator's first")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--varied", action="store_true", help="with symbolic sizes, or gaps between elements")
    parser.add_argument("--gradients", action="store_true", help="check those, and not the results")
    given = parser.parse_args()
    gc.set_threshold(50_000)
    tally, chooser = Tally(), random.Random(given.seed)
    cases = [(position, name, dtype) for name in given.names for position, dtype in enumerate(dtypes_of(name))]
    for done, (position, name, dtype) in enumerate(sorted(cases, key=lambda case: case[0])):
        most = given.others if position and given.others is not None else given.samples
        known = len(tally.failures)
        run(name, dtype, most, chooser, tally, given.varied, given.gradients)
        for failure in tally.failures[known:]:
            print(failure, flush=True)
        counts = f"{tally.passed.total()} passed, {tally.refused.total()} left to PyTorch"
        print(f"{done + 1} of {len(cases)}, {name}, {dtype}: {counts}, {len(tally.failures)} failed", file=sys.stderr)
    print(f"{len(given.names)} operators: {tally.passed.total()} samples passed, {len(tally.failures)} failed")
    print("passed:", *(f"{count} {dtype}" for dtype, count in tally.passed.most_common()), sep="\n  ")
    print("left to PyTorch:", *(f"{count} {reason}" for reason, count in tally.refused.most_common()), sep="\n  ")
    print("passed by their distance from f64's result:", dict(tally.by_accuracy))
    print("rules that no sample reached:", *sorted(map(str, RULES.keys() - tally.rules)))
    raise SystemExit(bool(tally.failures))


if __name__ == "__main__":
    main()
