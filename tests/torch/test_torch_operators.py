"""A seeded part of PyTorch's samples for the operators that we claim. support/operator_samples.py runs all."""

import math
import random
import re

import pytest
import torch

from bitlathe.torch.operators import RULES
from tests.support.operator_samples import CLAIMED, Tally, check, database, dtypes_of, run, samples_of
from tests.support.sampling import sweep_over

PARTS = 8
WITHOUT_RULES = {"aten.embedding_renorm.default", "aten._local_scalar_dense.default"}  # A few samples need these.


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_a_sample_of_every_operator(part):
    """One in three has another type than its first. Each has symbolic sizes, or gaps between its elements."""
    chooser, tally, names = random.Random(part), Tally(), CLAIMED[part::PARTS]
    for name in names:
        dtype = chooser.choice(dtypes_of(name)) if chooser.random() < 1 / 3 else dtypes_of(name)[0]
        run(name, dtype, 1, chooser, tally, varied=True)
    assert not tally.failures
    assert {reason.partition(":")[0] for reason in tally.refused if "no rule" in reason} <= WITHOUT_RULES
    assert tally.passed.total() >= 0.8 * len(names), tally.refused


@pytest.mark.sweep
def test_the_gradients_of_windows_and_indexing():
    chooser, tally = random.Random(0), Tally()
    names = [
        name for name in CLAIMED if re.search(r"conv|pool|scatter|index_|gather|\.embedding$|^sort|topk|cumm", name)
    ]
    for name in names:
        run(name, torch.float32, 2, chooser, tally, differentiates=True)
    assert not tally.failures and tally.passed.total() >= 1.6 * len(names), tally.refused


@sweep_over("dtype", [torch.float32, torch.float16])
def test_elementwise_operators_at_special_values(dtype):
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo

    values = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.5, -2.5, 3, 20, -100, 3e4], dtype=dtype)
    a, b = (column.clone() for column in torch.cartesian_prod(values, values).unbind(1))
    tally, failures = Tally(), []
    for name in CLAIMED:
        info = database()[name]
        if isinstance(info, BinaryUfuncInfo | UnaryUfuncInfo) and dtype in dtypes_of(name):
            first = samples_of(name, dtype)[0]
            rest = (b,) if isinstance(info, BinaryUfuncInfo) else first.args
            if not any(map(torch.is_tensor, first.args)) or isinstance(info, BinaryUfuncInfo):
                try:
                    check(name, SampleInput(a.clone(), args=rest, kwargs=first.kwargs), tally)
                except AssertionError as error:
                    failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)
    assert tally.passed.total() > 100


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.floor.default, RULES[torch.ops.aten.trunc.default])
    with pytest.raises(AssertionError, match="not close"):
        check("floor", samples_of("floor", torch.float16)[0], Tally())
