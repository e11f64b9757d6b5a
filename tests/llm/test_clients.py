"""The openai and anthropic packages against a real server: tools, structured output, reasoning and streams."""

import json
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

import bitlathe as bl
from bitlathe.llm.constraints import Guides
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.server.access import Access
from bitlathe.llm.server.service import Service
from bitlathe.llm.speculation.sources import Drafting
from tests.support.models import CHAT_TEMPLATE, edit_json, save_llama
from tests.support.scripts import say
from tests.support.servers import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for /v1/completions.
KEY, HI = "sesame", [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>\n{{"name": "Weather", "arguments": {{"city": "{}", "sunny": true}}}}\n</tool_call>'.format
CALLING = f"<think>Hm.</think>Let me see.\n{CALL('Rome')}\n{CALL('Oslo')}<|end|>"
CITIES = [{"city": city, "sunny": True} for city in ("Rome", "Oslo")]


class Weather(pydantic.BaseModel):
    city: Literal["Rome", "Oslo"]
    sunny: bool


FUNCTION = {"name": "Weather", "parameters": Weather.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("model"), vocab_size=270, max_position_embeddings=2000)
    edit_json(folder / "tokenizer_config.json", chat_template=f"{{# <think> #}}{CHAT_TEMPLATE}")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=5)
    engine = Engine(folder, Precision(), threads=1, drafting=Drafting(None))
    with serving(Service(engine, "tiny", 8), Access(KEY), 1 << 20) as port:
        url, options = f"http://127.0.0.1:{port}", {"api_key": KEY, "max_retries": 0, "timeout": 120}
        with (
            openai.OpenAI(base_url=f"{url}/v1", **options) as one,
            anthropic.Anthropic(base_url=url, **options) as other,
        ):
            yield SimpleNamespace(folder=folder, url=url, openai=one, anthropic=other)


@pytest.fixture
def script(server, monkeypatch):
    return partial(say, monkeypatch, server.folder)


def fetched(server, path, body=None):
    headers = {"x-api-key": KEY, "content-type": "application/json"}
    request = urllib.request.Request(server.url + path, body and json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return response.read().decode()


def test_a_chat_calls_tools_whole_and_streamed_and_takes_their_results(server, script):
    script(CALLING)
    completions, request = server.openai.chat.completions, {"model": "tiny", "tools": TOOLS}
    whole = completions.create(messages=HI, **request)
    type(whole).model_validate(whole.to_dict())
    with completions.stream(messages=HI, **request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for (choice,) in (whole.choices, streamed.choices):
        message = choice.message
        assert (choice.finish_reason, message.content, message.reasoning_content) == (
            "tool_calls",
            "Let me see.",
            "Hm.",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
        assert len({call.id for call in message.tool_calls}) == 2

    prompts = script("Fine.<|end|>")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "21 C"} for call in message.tool_calls]
    (choice,) = completions.create(messages=[*HI, whole.choices[0].message, *results], **request).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("Fine.", None, "stop")
    assert CALL("Oslo") in prompts[0] and prompts[0].count("21 C") == 2


def test_parse_gives_objects_from_a_model_that_knows_no_json(server):
    client, request = (
        server.openai,
        {"model": "tiny", "extra_body": {"seed": 1, "top_k": 0, "reasoning_format": "auto"}},
    )
    options = request | {"messages": HI, "logit_bias": {"27": -100}}  # With no "<", it does not start to reason.
    parsed = client.chat.completions.parse(response_format=Weather, n=3, **options)
    assert [type(choice.message.parsed) for choice in parsed.choices] == [Weather] * 3
    tools = [openai.pydantic_function_tool(Weather)]
    called = client.chat.completions.parse(
        tools=tools, tool_choice={"type": "function", "function": {"name": "Weather"}}, **request, messages=HI
    )
    assert isinstance(called.choices[0].message.tool_calls[0].function.parsed_arguments, Weather)
    free = client.chat.completions.create(response_format={"type": "json_object"}, max_tokens=4, **options)
    assert free.choices[0].message.content.startswith("{")


def test_responses_whole_streamed_and_parsed(server, script):
    script(CALLING)
    responses, request = (
        server.openai.responses,
        {"model": "tiny", "tools": [{"type": "function", "strict": False, **FUNCTION}]},
    )
    whole = responses.create(input="Hi", instructions="Be brief.", **request)
    type(whole).model_validate(whole.to_dict())
    with responses.stream(input=HI, **request) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Let me see."
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Hm.", "Let me see.")
        assert [json.loads(call.arguments) for call in calls] == CITIES

    prompts = script('{"city": "Oslo", "sunny": false}<|end|>')
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "21 C"} for call in calls]
    parsed = responses.parse(input=[*HI, *streamed.output, *results], text_format=Weather, store=False, **request)
    assert parsed.output_parsed == Weather(city="Oslo", sunny=False)
    assert f"Let me see.\n{CALL('Rome')}" in prompts[0] and prompts[0].count("21 C") == 2
    cut = responses.create(model="tiny", input="Hi", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )


def test_anthropics_messages_whole_streamed_and_parsed(server, script):
    prompts, messages = script(CALLING), server.anthropic.messages
    tools = [{"name": "Weather", "input_schema": FUNCTION["parameters"], "cache_control": {"type": "ephemeral"}}]
    request = {"model": "tiny", "tools": tools, "system": "Be brief."}
    whole = messages.create(messages=HI, max_tokens=999, thinking={"type": "enabled", "budget_tokens": 1024}, **request)
    type(whole).model_validate(whole.to_dict())
    with messages.stream(messages=HI, max_tokens=999, tool_choice={"type": "auto"}, **request) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, *uses = message.content
        assert (message.stop_reason, thinking.thinking, text.text) == ("tool_use", "Hm.", "Let me see.")
        assert [use.input for use in uses] == CITIES and "Be brief." in prompts[0]
        counted = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert counted == messages.count_tokens(messages=HI, **request).input_tokens

    prompts = script('{"city": "Oslo", "sunny": false}<|end|>')
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "21 C"} for use in uses]
    history = [*HI, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": results}]
    parsed = messages.parse(messages=history, max_tokens=99, output_format=Weather, **request)
    assert parsed.parsed_output == Weather(city="Oslo", sunny=False) and prompts[0].count("21 C") == 2
    stopped = messages.create(model="tiny", messages=HI, max_tokens=99, stop_sequences=["Oslo", "city"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ('{"', "stop_sequence", "city")
    one = {"type": "any", "disable_parallel_tool_use": True}
    # Seeded, since by chance the model could reason until its tokens run out.
    forced = messages.create(messages=HI, max_tokens=999, tool_choice=one, extra_body={"seed": 2}, **request)
    (use,) = forced.content
    Weather(**use.input)


def test_anthropics_errors_have_its_form(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].type is .*image") as caught:
        server.anthropic.messages.create(model="tiny", max_tokens=1, messages=[{"role": "user", "content": [image]}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key="wrong").messages.create(model="tiny", max_tokens=1, messages=HI)


def test_sampling_starts_from_the_models_settings_and_takes_fields_that_change_nothing(server):
    options = {"max_tokens": 30, "seed": 2, "presence_penalty": 0.5, "n": 2}
    expected = bl.LLM(server.folder).generate("Once", temperature=0.6, top_k=5, repetition_penalty=1.2, **options)
    extra = {"min_p": 0, "repeat_penalty": 1.2, "cache_prompt": True, "keep_alive": "5m", "typical_p": 1}
    whole = server.openai.completions.create(model="tiny", prompt="Once", **options, extra_body=extra)
    assert [choice.text for choice in whole.choices] == [
        out.text for out in expected
    ] and whole.usage.prompt_tokens == 4
    history = [*HI, {"role": "assistant", "content": "Yes", "reasoning_content": ""}, *HI]
    assert server.openai.chat.completions.create(
        model="tiny", messages=history, max_tokens=-1, stop=[*"abcdefghij"]
    ).choices


def test_an_echo_scores_the_prompt_as_lm_eval_asks(server):
    tokens = json.loads(fetched(server, "/tokenize", {"content": "Hi<|end|>é"}))["tokens"]
    assert json.loads(fetched(server, "/detokenize", {"tokens": tokens}))["content"] == "Hi<|end|>é"
    expected = bl.LLM(server.folder).generate(tokens, max_tokens=1, echo=True, logprobs=1)
    whole = server.openai.completions.create(
        model="tiny", prompt=[tokens], max_tokens=1, echo=True, logprobs=1, temperature=0
    )
    ((choice,), usage) = whole.choices, whole.usage
    assert choice.text.startswith("Hi<|end|>é") and (usage.prompt_tokens, usage.completion_tokens) == (5, 1)
    assert choice.logprobs.token_logprobs == [*map(dict.get, expected.logprobs, expected.tokens)]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None


def test_metrics_count_requests_and_tokens(server):
    def figures():
        families = text_string_to_metric_families(fetched(server, "/metrics"))
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    before = figures()
    server.openai.completions.create(model="tiny", prompt="abc", max_tokens=5, extra_body={"ignore_eos": True})
    gains = {name: value - before.get(name, 0) for name, value in figures().items()}
    assert [gains["bitlathe_tokens_total", kind] for kind in ("prompt", "generated")] == [3, 5]
    assert gains["bitlathe_requests_total", "200"] == gains[("bitlathe_first_token_seconds_count",)] == 1


def test_a_schema_that_is_being_compiled_delays_no_other_request(server, monkeypatch):
    has_begun, may_end, guide = threading.Event(), threading.Event(), Guides.guide
    monkeypatch.setattr(Guides, "guide", lambda *given: has_begun.set() or (may_end.wait(120) and guide(*given)))
    chat = partial(server.openai.chat.completions.create, model="tiny", messages=HI, max_tokens=2)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(chat, response_format={"type": "json_schema", "json_schema": {"schema": {"type": "text"}}})
        assert has_begun.wait(120) and chat().choices and not slow.done()
        may_end.set()
        with pytest.raises(openai.BadRequestError, match="constraint cannot be followed"):
            slow.result()
