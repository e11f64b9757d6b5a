"""Each family's tiny checkpoint against transformers."""

from functools import cache

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.precision import Precision
from tests.support.families import FAMILIES, save_model, tiny_model
from tests.support.reference_models import reference_logits
from tests.support.sampling import sweep_over

TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()  # Past every window, and over several pages.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_model(tmp_path_factory.mktemp("model"), tiny_model(name)))


@sweep_over("name", FAMILIES)
def test_logits_match_transformers_and_have_the_same_bits_when_decoded(name, saved):
    logits = bl.LLM(saved(name), threads=2).logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(tiny_model(name), TOKENS), atol=1e-4, rtol=0)
    decoding = Engine(saved(name), Precision(), threads=1, limits=Limits(step_tokens=1))
    np.testing.assert_array_equal(decoding.logits(TOKENS), logits)
