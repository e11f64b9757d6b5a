"""A model's plan is kept on disk, and serves only the same graph."""

import shutil

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.graph import plan_cache
from bitlathe.runtime import loader
from tests.support.models import edit_json
from tests.support.reference_models import reference, reference_logits

TOKENS = [*range(9)]


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """A list that grows with each model that is lowered, from an empty cache."""
    calls, lower = [], plan_cache.lower
    monkeypatch.setenv("BITLATHE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(plan_cache, "lower", lambda *given: calls.append(given) or lower(*given))
    return calls


def test_a_second_start_runs_no_pass_and_another_constant_gets_its_own_plan(tiny, lowered, tmp_path):
    first, second = (bl.LLM(tiny).logits(TOKENS) for _ in range(2))
    assert len(lowered) == 1 and np.array_equal(first, second)
    edit_json((other := shutil.copytree(tiny, tmp_path / "other")) / "config.json", rms_norm_eps=0.5)
    np.testing.assert_allclose(bl.LLM(other).logits(TOKENS), reference_logits(reference(other), TOKENS), atol=2e-4)
    assert len(lowered) == 2


def test_a_kernel_that_the_cache_has_lost_is_compiled_again(tiny, lowered, monkeypatch):
    expected, read, lost = bl.LLM(tiny, "int4_g32").logits(TOKENS), loader._read, []
    known = dict(loader._loaded)
    monkeypatch.setattr(
        loader, "_loaded", type("Forgetful", (dict,), {"get": lambda _, key: lost and known.get(key)})()
    )
    monkeypatch.setattr(loader, "_read", lambda key: read(key) if lost else lost.append(key))
    assert np.array_equal(bl.LLM(tiny, "int4_g32").logits(TOKENS), expected) and len(lowered) == 2
