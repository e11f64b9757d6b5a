"""Penalties, biases and min-p against transformers', several replies to a prompt, and a prompt's log-probabilities."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.penalties import penalised
from bitlathe.llm.precision import Precision
from bitlathe.llm.replies import joined
from bitlathe.llm.sampler import Draw, choose
from bitlathe.llm.sampling import Sampling, suggested_sampling
from tests.support.families import tiny_model
from tests.support.gguf_models import Conversion
from tests.support.reference_models import reference, reference_logits

TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()
LOGITS = 3 * np.random.default_rng(0).standard_normal(258).astype(np.float32)


@pytest.fixture(scope="module")
def llm(tiny):
    return bl.LLM(tiny)


def test_the_repetition_penalty_and_biases_generate_as_in_transformers(llm, tiny):
    options = {"repetition_penalty": 1.7, "sequence_bias": None, "max_new_tokens": 40, "eos_token_id": None}
    expected = reference(tiny).generate(torch.tensor([TOKENS[:30]]), do_sample=False, **options)[0, 30:].tolist()
    out = llm.generate(TOKENS[:30], max_tokens=40, ignore_eos=True, repetition_penalty=1.7, logprobs=0)
    assert out.tokens == expected != llm.generate(TOKENS[:30], max_tokens=40, ignore_eos=True).tokens
    own = torch.tensor(reference_logits(reference(tiny), TOKENS[:30] + expected)).log_softmax(1)[29:-1]
    np.testing.assert_allclose(
        [next(iter(each.values())) for each in out.logprobs], own[range(40), expected], atol=1e-3
    )
    assert llm.generate("a", max_tokens=3, logit_bias={7: 100}).tokens == [7] * 3
    assert expected[0] not in llm.generate(TOKENS[:30], logit_bias={expected[0]: -100}, temperature=1).tokens


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 30), st.none() | st.integers(0, 30))
def test_frequency_and_presence_count_the_generated_tokens_in_the_window(tokens, prompt, window):
    sampling = Sampling(1, frequency_penalty=0.3, presence_penalty=-0.7, repetition_window=window)
    counted = [
        token for at, token in enumerate(tokens) if at >= prompt and (window is None or len(tokens) - at <= window)
    ]
    expected = [x - 0.3 * counted.count(token) + 0.7 * (token in counted) for token, x in enumerate(LOGITS)]
    np.testing.assert_allclose(penalised(LOGITS, sampling, tokens, prompt), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(None, 1, 0.1), (None, 0.6, 0.02), (20, 0.95, 0.2), (None, 1, 1)]
)
def test_min_p_keeps_what_transformers_keeps(top_k, top_p, min_p):
    scores = transformers.TopKLogitsWarper(top_k or 258)(None, torch.tensor(LOGITS[None] / 1.5))
    scores = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, scores))
    draws = [Draw(0, Sampling(1, 1.5, top_k, top_p, min_p=min_p), u) for u in (np.arange(2000) + 0.5) / 2000]
    counts = np.bincount([choice.token for choice in choose(LOGITS[None], draws, 1)], minlength=258)
    np.testing.assert_allclose(counts / 2000, scores.softmax(1)[0], atol=1e-3)


def test_replies_to_one_prompt_differ_and_share_its_pages(llm):
    options = {"max_tokens": 20, "temperature": 1, "seed": 5}
    outs = llm.generate([TOKENS[::-1], TOKENS[:3]], n=3, **options)
    assert [out.index for out in outs] == [*range(6)] and len({tuple(out.tokens) for out in outs}) == 6
    assert outs[0] == llm.generate(TOKENS[::-1], **options) and outs[3:5] == llm.generate(TOKENS[:3], n=2, **options)
    replies = llm._engine.replies([TOKENS[5:]], Sampling(2, n=3))
    list(llm._engine.stream(replies))
    assert [reply.sequence.reused for reply in replies] == [0, 128, 128]


@pytest.mark.parametrize(("step_tokens", "max_tokens"), [(None, 0), (1, 2), (23, 1), (149, 0)])
def test_an_echo_has_the_prompts_log_probabilities_even_if_it_is_cached(tiny, step_tokens, max_tokens):
    engine = Engine(tiny, Precision(), limits=Limits(step_tokens=step_tokens))
    plain = joined([*engine.stream(engine.replies([TOKENS], Sampling(max_tokens, logprobs=1)))])
    out = joined([*engine.stream(engine.replies([TOKENS], Sampling(max_tokens, logprobs=1, echo=True)))])
    expected = torch.tensor(reference_logits(reference(tiny), TOKENS)).log_softmax(1)[:-1]
    assert (out.tokens, out.logprobs[0], out.logprobs[150:]) == (TOKENS + plain.tokens, {}, plain.logprobs)
    scored = out.logprobs[1:150]
    np.testing.assert_allclose([*map(dict.get, scored, TOKENS[1:])], expected[range(149), TOKENS[1:]], atol=1e-3)
    assert [next(iter(each)) for each in scored] == expected.argmax(1).tolist()


def test_a_models_suggestions_come_from_its_config_or_its_gguf_file(tmp_path):
    config = {"do_sample": True, "top_k": -1, "top_p": 0.8, "repetition_penalty": 1.05, "bos_token_id": 1}
    assert suggested_sampling(config) == {"temperature": 1, "top_p": 0.8, "repetition_penalty": 1.05}
    assert suggested_sampling({"do_sample": False, "temperature": 0.6}) == {"temperature": 0}
    conversion = Conversion(tiny_model("olmo2"))
    conversion.keys |= {"sampling_temp": 0.5, "sampling_top_k": 20, "sampling_penalty_last_n": 64}
    conversion.keys |= {"tokenizer_model": "gpt2", "token_list": [f"t{n}" for n in range(258)]}
    suggested = Engine(conversion.write(tmp_path / "m.gguf"), Precision()).suggested_sampling
    assert suggested == {"temperature": 0.5, "top_k": 20, "repetition_window": 64}


@pytest.mark.parametrize(
    "options",
    [{"min_p": 2}, {"n": 0}, {"repetition_penalty": 0}, {"logit_bias": {1: 101}}, {"logit_bias": {-1: 1}}],
    ids=str,
)
def test_a_bad_value_is_named(llm, options):
    with pytest.raises(bl.BitlatheError, match=f"^{next(iter(options))} .*Use"):
        llm.generate("a", **options)
