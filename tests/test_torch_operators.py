"""A seeded part of PyTorch's samples for the operators that we claim. `python tests/operator_samples.py` runs all."""

import random

import pytest
import torch
from operator_samples import CLAIMED, Tally, check, dtypes_of, run, samples_of

from bitlathe.torch.operators import RULES

PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_a_sample_of_every_operator(part):
    """One in three has another type than its first. Each has symbolic sizes, or gaps between its elements."""
    chooser, tally, names = random.Random(part), Tally(), CLAIMED[part::PARTS]
    for name in names:
        dtype = chooser.choice(dtypes_of(name)) if chooser.random() < 1 / 3 else dtypes_of(name)[0]
        run(name, dtype, 1, chooser, tally, varied=True)
    assert not tally.failures
    assert tally.passed.total() >= 0.8 * len(names), tally.refused


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.floor.default, RULES[torch.ops.aten.trunc.default])
    with pytest.raises(AssertionError, match="not close"):
        check("floor", samples_of("floor", torch.float16)[0], Tally())
