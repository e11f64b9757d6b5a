"""A real model, downloaded from the Hub, against transformers."""

import runpy

import numpy as np
import pytest
import torch
import transformers

import bitlathe as bl
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.precision import Precision
from bitlathe.llm.tokenizer import Tokenizer
from tests.support.models import SMOLLM
from tests.support.paths import ROOT
from tests.support.reference_models import reference, reference_logits

MESSAGES = [
    {"role": "user", "content": "Explain, step by step and at length, how a compiler turns a program into code."}
]


@pytest.fixture(scope="module")
def expected(smollm):
    """A prompt, the 64 greedy tokens that follow it, and the logits of them all."""
    model, tokenizer = reference(smollm), transformers.AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)[0].tolist()
    return prompt, tokens[len(prompt) :], reference_logits(model, tokens)


def test_f32_matches_transformers(expected, smollm):
    prompt, answer, logits = expected
    llm = bl.LLM(SMOLLM, weights="f32")
    assert Tokenizer(smollm).encode_chat(MESSAGES) == prompt
    assert np.abs(llm.logits(prompt + answer) - logits).max() < 2e-3
    assert len(answer) == 64 and llm.chat(MESSAGES, max_tokens=64).tokens == answer


def test_int4_stays_near_and_decodes_to_the_bits_of_a_prompt(expected):
    prompt, answer, logits = expected
    precision, tokens = Precision.parse("int4_g32", None, None), prompt + answer
    whole = Engine(SMOLLM, precision, threads=2).logits(tokens)
    exact, ours = (torch.from_numpy(rows[len(prompt) :]).log_softmax(1) for rows in (logits, whole))
    assert (exact.exp() * (exact - ours)).sum(1).mean() < 0.3
    decoding = Engine(SMOLLM, precision, threads=1, limits=Limits(step_tokens=1))
    np.testing.assert_array_equal(decoding.logits(tokens), whole)


@pytest.mark.sweep
def test_the_example_runs_a_new_format_in_five_lines(smollm, capsys):
    example = ROOT / "examples" / "new_format.py"
    runpy.run_path(str(example))
    assert "Paris" in capsys.readouterr().out and len(example.read_text().splitlines()) <= 5


@pytest.mark.sweep
def test_the_example_runs_a_trellis_in_under_15_lines(smollm, capsys):
    example = ROOT / "examples" / "trellis.py"
    runpy.run_path(str(example))
    assert "Paris" in capsys.readouterr().out and len(example.read_text().splitlines()) < 15
