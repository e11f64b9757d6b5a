"""Structured output from a random model, which follows no format by itself."""

import json
import re
from functools import reduce

import jsonschema
import pydantic
import pytest

import bitlathe as bl
from tests.support.models import SMOLLM
from tests.support.schemas import SCHEMAS, record

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny):
    return bl.LLM(tiny, threads=1)


def test_of_200_sampled_answers_all_that_finish_fit_their_schemas(llm):
    finished = 0
    for seed, schema in enumerate(SCHEMAS):
        for out in llm.chat(HI, json_schema=schema, n=10, temperature=1, seed=seed, max_tokens=150):
            if out.finish_reason == "stop":
                jsonschema.validate(json.loads(out.text), schema, format_checker=jsonschema.FormatChecker())
                finished += 1
    assert finished > 180


@pytest.mark.parametrize("pattern", [r"\d{2,4}/[a-c]+\.", " (yes|no)", "é{2}\n<\\|end\\|>", "(?i)ab?"])
def test_an_answer_matches_a_regular_expression(llm, pattern):
    outs = llm.chat(HI, regex=pattern, n=8, temperature=1, seed=0, ignore_eos=True)
    assert all(re.fullmatch(pattern, out.text) and out.finish_reason == "stop" for out in outs)


def test_an_answer_is_one_of_the_choices(llm):
    choices = ["yes", "yes, but", 'a "b" \\', "<|end|>", "\N{SLIGHTLY SMILING FACE}\x01"]
    assert {out.text for out in llm.generate("Hi", choices=choices, n=60, temperature=9, seed=0)} == {*choices}


def test_a_real_vocabulary_keeps_a_special_tokens_spelling_as_text():
    class Answer(pydantic.BaseModel):
        capital: str

    llm, question = bl.LLM(SMOLLM, "int4_g32"), [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in Answer.model_validate_json(llm.chat(question, json_schema=Answer).text).capital
    assert llm.chat(question, choices=["a <|im_end|> b"]).text == "a <|im_end|> b"


@pytest.mark.parametrize("draft", ["none", "lookup"])
def test_forced_tokens_take_no_steps_of_their_own(tiny, draft, monkeypatch):
    llm, steps = bl.LLM(tiny, draft=draft), []
    runner = llm._engine.load().runner
    monkeypatch.setattr(runner, "step", lambda chunks, step=runner.step: steps.append(chunks) or step(chunks))
    out = llm.generate("Hi", json_schema=record(a_rather_long_name={"type": "boolean"}, and_another={"const": 12345}))
    assert len(out.tokens) > 45 and len(steps) <= 3


def test_a_seeded_result_is_the_same_alone_in_a_batch_and_with_drafts(llm, tiny):
    plain, drafted = bl.LLM(tiny, draft="none"), bl.LLM(tiny, draft=tiny)
    drafted._engine.load().drafter.model.cost.of_rows = lambda rows: 0
    options = {"temperature": 0.4, "seed": 1, "logprobs": 2, "max_tokens": 60, "min_p": 0.01, "echo": True, "n": 2}
    options |= {"frequency_penalty": 0.1, "presence_penalty": 0.2, "repetition_penalty": 1.05, "logit_bias": {70: 2}}
    for constraint in ({"json_schema": SCHEMAS[11]}, {"regex": "(ab|cd|[e-z])+"}, {}):
        prompts = ["ab " * 30, "x", "The lathe"]
        alone = [out for prompt in prompts for out in plain.generate(prompt, **options, **constraint)]
        assert all(each.generate(prompts, **options, **constraint) == alone for each in (plain, llm, drafted))
    assert drafted._engine.load().accepted > 50


def nested(depth):
    return record(a=nested(depth - 1)) if depth else {"type": "null"}


def chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "allOf": [{"$ref": "#/$defs/d0"}, {"type": "null"}]}


# Few references, each far down. Followed, they would overflow the stack.
DEEP_CHAIN = {
    "$defs": {
        str(n): reduce(lambda inner, _: {"items": inner}, range(40), {"$ref": f"#/$defs/{(n + 1) % 99}"})
        for n in range(99)
    },
    "$ref": "#/$defs/0",
}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "text"}}, "cannot be followed: .*text"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be followed"),
        ({"json_schema": {"$ref": "#/$defs/none"}}, "cannot be followed"),
        ({"json_schema": {"$ref": "#"}}, "cannot be followed"),
        ({"json_schema": "object"}, "Use a JSON object"),
        ({"json_schema": {"const": {1}}}, "is not JSON"),
        ({"json_schema": nested(30)}, "nested more than 48 deep"),
        ({"json_schema": chain(1500)}, "over 1,000 keys"),
        ({"json_schema": chain(600)}, "may nest over 1,000 deep"),
        ({"json_schema": DEEP_CHAIN}, "may nest over 1,000 deep"),
        ({"json_schema": {"enum": [f"word {n}" for n in range(10_000)]}}, "bytes, but the limit is 100,000"),
        ({"regex": "(a"}, "cannot be followed"),
        ({"regex": "(" * 5000 + ")" * 5000}, "cannot be followed"),
        ({"choices": []}, "Use a list of strings"),
        ({"choices": ["a"], "regex": "a"}, "Give one"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_constraint_is_refused(llm, options, message):
    with pytest.raises(bl.BitlatheError, match=message):
        llm.generate("Hi", **options)


def test_a_schema_at_the_limits_is_followed(llm):
    assert json.loads(llm.generate("Hi", json_schema=nested(23)).text)
