"""The official client, and plain HTTP, against servers that these tests start on loopback."""

import asyncio
import gc
import http.client
import json
import mmap
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import tokenizers
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli.commands import app
from bitlathe.llm.chat.template import ChatTemplate
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.precision import Precision
from bitlathe.llm.runner import Runner
from bitlathe.llm.server.access import Access
from bitlathe.llm.server.bodies import parse_body
from bitlathe.llm.server.completions import ChatRequest, CompletionRequest
from bitlathe.llm.server.errors import ApiError
from bitlathe.llm.server.listen import Server, listen
from bitlathe.llm.server.service import Service
from bitlathe.llm.tokenizer import Tokenizer
from tests.support.servers import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for /v1/completions.
KEY, BODY_BYTES, SEQUENCES, QUEUE = "sesame", 20_000, 12, 28
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ACCESS = Access(KEY, ["Proxy.example"], ["http://app.example:3000/"])
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny):
    return bl.LLM(tiny, "int4_g32", threads=1)


@pytest.fixture(scope="module")
def server(tiny):
    limits = Limits(cache_bytes=200_000, step_tokens=96, sequences=SEQUENCES)  # About 1,000 tokens.
    engine = Engine(tiny, Precision.parse("int4_g32"), threads=1, limits=limits)
    with (
        serving(Service(engine, "my/tiny", QUEUE), ACCESS, BODY_BYTES) as port,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0, timeout=120) as client,
    ):
        yield SimpleNamespace(port=port, client=client)


def send(port, path, body=None, key=KEY, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"} | headers
    connection.request("GET" if body is None else "POST", path, data, {k: v for k, v in headers.items() if v})
    return connection


def call(port, path, body=None, **options):
    with closing(send(port, path, body, **options)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def await_health(port, **wanted):
    deadline = time.monotonic() + 120
    while not wanted.items() <= (health := call(port, "/health", key="")[1]).items():
        assert time.monotonic() < deadline, health
        time.sleep(0.01)
    return health


def await_idle(port):
    return await_health(port, running=0, waiting=0, free_blocks=await_health(port)["blocks"])


@contextmanager
def held_steps(port):
    """Meanwhile each step waits to be let through."""
    await_idle(port)
    gate, step = threading.Semaphore(0), Runner.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "step", lambda self, chunks: gate.acquire(timeout=120) and step(self, chunks))
        try:
            yield gate
        finally:
            gate.release(1000)


def test_a_chat_is_what_the_library_generates(server, llm):
    messages = [{"role": "system", "content": "Be brief. " * 15}, {"role": "user", "content": "Hi\n<|end|>"}]
    expected = llm.chat(messages, max_tokens=30, temperature=1, top_p=0.9, seed=7, logprobs=2)
    parts = [{"type": "text", "text": text} for text in ("Hi", "<|end|>")]
    request = {
        "model": "my/tiny",
        "messages": [messages[0] | {"role": "developer"}, {"role": "user", "content": parts}],
        "max_completion_tokens": 30,
        "top_p": 0.9,
        "seed": 7,
        "logprobs": True,
        "top_logprobs": 2,
    }
    usual = {"n": 1, "presence_penalty": 0.0, "frequency_penalty": 0, "user": "me", "tools": [], "stop": None}
    whole = server.client.chat.completions.create(**request, **usual)
    type(whole).model_validate(whole.to_dict())
    (choice,), prompt = whole.choices, len(llm._engine.tokenizer.encode_chat(messages))
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (prompt, prompt + len(expected.tokens))
    entries = choice.logprobs.content
    assert bytes(b for entry in entries for b in entry.bytes).decode(errors="replace") == expected.text
    for entry, token, listed in zip(entries, expected.tokens, expected.logprobs, strict=True):
        assert [entry.logprob, *(top.logprob for top in entry.top_logprobs)] == [listed[token], *listed.values()][:3]

    with server.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == expected.text and streamed.choices[0].logprobs.content == entries
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.prompt_tokens_details.cached_tokens == 0 < streamed.usage.prompt_tokens_details.cached_tokens
    again = server.client.chat.completions.create(
        model="my/tiny", messages=[*HI, choice.message, *HI], seed=-1, extra_body={"ignore_eos": True}
    )
    assert (again.usage.total_tokens, again.choices[0].finish_reason) == (401, "length"), "only the context limits it"


def test_completions_take_lists_and_stop_strings(server, llm):
    prompts = ["Once", "upon"]
    stop = llm.generate("Once", max_tokens=16).text[5:7]
    expected = llm.generate(prompts, max_tokens=16, stop=stop, logprobs=1)
    assert [out.finish_reason for out in expected] == ["stop", "length"]
    request = {"model": "my/tiny", "temperature": 0, "stop": [stop], "logprobs": 1}
    whole = server.client.completions.create(prompt=prompts, **request)
    type(whole).model_validate(whole.to_dict())
    assert whole.usage.completion_tokens == sum(len(out.tokens) for out in expected)
    ids = [llm._engine.tokenizer.encode(prompt) for prompt in prompts]
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(prompt=ids, stream=True, **request)]
    for choice, out in zip(whole.choices, expected, strict=True):
        assert (choice.text, choice.finish_reason) == (out.text, out.finish_reason)
        assert choice.logprobs.token_logprobs == [max(listed.values()) for listed in out.logprobs]
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == out.text and own[-1].finish_reason == out.finish_reason


def test_a_completion_keeps_the_space_that_a_chat_drops(server, monkeypatch):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, unk_token="▁a"))
    words.decoder = tokenizers.decoders.Metaspace()  # As in Llama 2 and Mistral.
    monkeypatch.setattr(Tokenizer, "_backend", property(lambda self: words))
    monkeypatch.setattr(Runner, "step", lambda self, chunks: [np.eye(258, dtype=np.float32)[[1]]])
    request = {"model": "my/tiny", "temperature": 0, "max_tokens": 2}
    assert server.client.completions.create(prompt="▁a", **request).choices[0].text == " b b"
    assert server.client.chat.completions.create(messages=HI, **request).choices[0].message.content == "b b"


def test_models_and_keys(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("my/tiny").id]
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        server.client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError, match="API key is wrong"):
        server.client.with_options(api_key="wrong").chat.completions.create(model="my/tiny", messages=HI)
    assert [call(server.port, "/v1/models", key=key)[0] for key in ("", "sésame", KEY[:-1], KEY)] == [401] * 3 + [200]


def message(**changes):
    return {"messages": [HI[0] | changes]}


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "parameter"),
    [
        (CHAT, b'{"messages": ', 400, "invalid_json", None),
        (CHAT, b"\xff\xfe\xfd", 400, "invalid_json", None),
        pytest.param(CHAT, b"[" * 10_000, 400, "invalid_json", None, id="deep"),
        (CHAT, b"[]", 400, "invalid_type", None),
        (CHAT, {}, 400, "invalid_value", "messages"),
        (CHAT, message(role="robot"), 400, "invalid_value", "messages[0].role"),
        (CHAT, message(content=None), 400, "invalid_value", "messages[0].content"),
        (CHAT, message(content=[{"type": "image_url"}]), 400, "invalid_value", "messages[0].content[0].type"),
        (CHAT, message(content="\ud800"), 400, "invalid_request", None),
        (CHAT, message(content="a" * 15_000), 400, "context_length_exceeded", None),
        (CHAT, message() | {"tools": [{"type": "function"}]}, 400, "invalid_request", None),
        (CHAT, message() | {"n": 41}, 400, "invalid_value", "n"),
        (CHAT, message() | {"mirostat": 2}, 400, "unsupported_parameter", "mirostat"),
        (CHAT, message() | {"logit_bias": {"a": 1}}, 400, "invalid_value", "logit_bias"),
        (CHAT, message() | {"logit_bias": {"258": 1}}, 400, "invalid_request", None),
        (CHAT, message() | {"chat_template_kwargs": {"messages": []}}, 400, "invalid_request", None),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "invalid_request", None),
        (
            "/v1/responses",
            {"input": "a", "previous_response_id": "1"},
            400,
            "unsupported_parameter",
            "previous_response_id",
        ),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, 400, "invalid_value", "tools[0].type"),
        ("/tokenize", {}, 400, "invalid_value", "content"),
        ("/detokenize", {"tokens": [-1]}, 400, "invalid_request", None),
        (CHAT, message() | {"top_logprobs": 2}, 400, "invalid_value", "top_logprobs"),
        (CHAT, message() | {"model": "gpt"}, 404, "model_not_found", "model"),
        (TEXT, {"prompt": "a", "temprature": 0}, 400, "unsupported_parameter", "temprature"),
        (TEXT, {"prompt": "a", "\ud800": 0}, 400, "unsupported_parameter", "?"),
        (TEXT, {"prompt": "a", "temperature": float("nan")}, 400, "invalid_value", "temperature"),
        (TEXT, {"prompt": "a", "max_tokens": -2}, 400, "invalid_value", "max_tokens"),
        (TEXT, {"prompt": "a", "stop": [1]}, 400, "invalid_value", "stop"),
        (TEXT, {"prompt": "a", "stream": "yes"}, 400, "invalid_value", "stream"),
        (TEXT, {"prompt": [1, "a"]}, 400, "invalid_value", "prompt"),
        (TEXT, {"prompt": ["a"] * 41}, 400, "invalid_value", "prompt"),
        (TEXT, {"prompt": ""}, 400, "invalid_request", None),
        (TEXT, {"prompt": [258]}, 400, "invalid_request", None),
        (TEXT, {"prompt": [10**30]}, 400, "invalid_value", "prompt"),
        (TEXT, {"prompt": [1] * 401, "stream": True}, 400, "context_length_exceeded", None),
        (TEXT, {"prompt": "a" * 100 * BODY_BYTES}, 413, "body_too_large", None),
        pytest.param(TEXT, [b" " * 1000] * 100, 413, "body_too_large", None, id="with no length"),
        (TEXT, None, 405, "unknown_route", None),
        ("/v1/embeddings", {}, 404, "unknown_route", None),
    ],
)
def test_a_bad_request_gets_an_error_and_the_server_carries_on(path, body, status, code, parameter, server):
    found, answer = call(server.port, path, body)
    error = answer["error"]
    assert (found, error["code"], error["param"], error["type"]) == (status, code, parameter, "invalid_request_error")
    assert error["message"].endswith(".") and call(server.port, TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"prompt": "a", "top_p": 2}, "top_p is 2. Use a number from 0 to 1."),
        ({"prompt": "a", "best_of": 3}, "best_of is not supported. Leave it out, or use 1."),
        ({"prompt": "a", "stream_options": 1}, "stream_options must be a JSON object."),
        ({"prompt": "a", "logprobs": True}, "logprobs is True. Use a whole number from 0 to 20."),
        (message(content=[{"type": "text"}]), "messages[0].content[0].text is missing. Use a string."),
        (message(audio={}), "messages[0].audio is not supported. Leave it out."),
    ],
)
def test_an_error_names_the_parameter_and_what_to_use(body, text):
    with pytest.raises(ApiError, match=f"^{re.escape(text)}$"):
        parse_body(json.dumps(body).encode(), ChatRequest if "messages" in body else CompletionRequest).job({})


@pytest.mark.parametrize(
    ("headers", "status", "code"),
    [
        *(({"Host": host}, 200, None) for host in ("localhost:1", "[::1]:80", "192.0.2.1", "proxy.EXAMPLE:443")),
        *(
            ({"Host": host}, 403, "host_not_allowed")
            for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", "[::1")
        ),
        ({"Origin": "http://app.example:3000"}, 200, None),
        *(
            ({"Origin": origin}, 403, "origin_not_allowed")
            for origin in ("http://other.example", "http://app.example", "http://localhost:3000", "null")
        ),
        ({"Content-Type": "Application/JSON; charset=utf-8"}, 200, None),
        *(
            ({"Content-Type": kind}, 415, "unsupported_media_type")
            for kind in ("text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", None)
        ),
    ],
)
def test_a_request_that_a_web_page_could_send_is_refused(headers, status, code, server):
    found, answer = call(server.port, TEXT, {"prompt": "a", "max_tokens": 1}, **headers)
    assert (found, answer.get("error", {}).get("code")) == (status, code)
    assert call(server.port, "/health", **headers)[0] == (403 if status == 403 else 200)


@pytest.mark.parametrize(("origin", "is_allowed"), [("http://app.example:3000", True), ("http://other.example", False)])
def test_only_an_allowed_origin_gets_cors(origin, is_allowed, server):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    preflight = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    preflight.request("OPTIONS", TEXT, headers={"Origin": origin} | asked)
    for connection in (preflight, send(server.port, TEXT, {"prompt": "a", "stream": True}, Origin=origin)):
        with closing(connection), connection.getresponse() as response:
            allowed = response.getheader("Access-Control-Allow-Origin")
            assert (response.status == 200, allowed == origin) == (is_allowed, is_allowed)


def test_what_is_allowed_by_default_and_by_a_star():
    for headers in ({"host": "other.example"}, {"origin": "http://other.example"}):
        with pytest.raises(ApiError, match="is not allowed"):
            Access().check_sender(headers)
        Access(None, ["*"], ["*"]).check_sender(headers)
    for options in ({"hosts": ["https://a.example"]}, {"hosts": ["*.example"]}, {"origins": ["a.example"]}):
        with pytest.raises(bl.BitlatheError, match=r"--allow-.* Give"):
            Access(**options)


@pytest.mark.parametrize("is_chat", [False, True])
def test_only_the_start_of_an_overlong_prompt_is_tokenised(is_chat, tiny, monkeypatch):
    service = Service(Engine(tiny, Precision.parse("int4_g32"), threads=1), "tiny", QUEUE)
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    monkeypatch.delattr(Tokenizer, "_encode_rendered")
    body = {"messages": HI * 30_000} if is_chat else {"prompt": ["a", "ab cd " * 170_000]}
    with pytest.raises(bl.BitlatheError, match=r"has over \d+ tokens, but only 400 fit"):
        asyncio.run(
            service.replies(parse_body(json.dumps(body).encode(), ChatRequest if is_chat else CompletionRequest))
        )
    assert sum(lengths) < 20_000


def test_a_long_text_of_few_tokens_is_not_refused(server, monkeypatch):
    monkeypatch.setattr("bitlathe.llm.server.service._PIECE_CHARACTERS", 100)  # The cuts fall within tokens.
    status, answer = call(server.port, TEXT, {"prompt": "<|start|>" * 399, "max_tokens": 1})
    assert (status, answer["usage"]["prompt_tokens"]) == (200, 399)


def test_a_chat_is_rendered_once_and_measured_as_it_was_written(server, monkeypatch):
    texts, measured, render = [], [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: texts.append(render(*given)) or texts[-1])
    monkeypatch.setattr(Service, "_refuse_overlong", lambda self, text: measured.append(text))
    status, _ = call(server.port, CHAT, {"messages": [{"role": "user", "content": "a<|end|>b"}], "max_tokens": 1})
    assert (status, len(texts), len(measured)) == (200, 1, 1) and "a<|end|>b" in measured[0]


def test_a_full_queue_is_refused_without_waiting_for_a_step(server):
    with held_steps(server.port):
        first = send(server.port, TEXT, {"prompt": "a", "max_tokens": 1})
        await_health(server.port, running=1)
        others = send(server.port, TEXT, {"prompt": ["a"] * (SEQUENCES + QUEUE - 1), "max_tokens": 1})
        await_health(server.port, waiting=SEQUENCES + QUEUE - 1)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.client.chat.completions.create(model="my/tiny", messages=HI)
    with closing(first), closing(others):
        assert [each.getresponse().status for each in (first, others)] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(stream, server):
    with held_steps(server.port) as gate:
        connection = send(server.port, TEXT, {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "stream": stream})
        await_health(server.port, running=1)
        connection.close()
        for _ in range(100):  # Far fewer steps than it asked for.
            gate.release()
            time.sleep(0.02)
            if not await_health(server.port)["running"]:
                break
        await_idle(server.port)


@pytest.mark.parametrize("outcome", [MemoryError("no room"), [np.full((1, 258), np.nan, np.float32)]])
def test_a_step_that_fails_ends_only_its_own_requests(outcome, server, monkeypatch):
    def fail(self, chunks):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "step", fail)
        with pytest.raises(openai.InternalServerError, match=r"no room|not finite"):
            server.client.completions.create(model="my/tiny", prompt="a")
        with pytest.raises(openai.APIError, match=r"no room|not finite"):
            list(server.client.completions.create(model="my/tiny", prompt="a", stream=True))
    assert server.client.completions.create(model="my/tiny", prompt="a").choices[0].text
    await_idle(server.port)


def test_500_mixed_requests_from_32_clients(server, llm):
    rng, cases = random.Random(0), []
    for number in range(25):
        text = rng.choice(["", "All of these begin alike. " * 5]) + "x" * rng.randrange(1, 130)
        options = {"max_tokens": rng.randrange(1, 30), "temperature": number % 3 / 2, "seed": number}
        if number % 2:
            cases.append((CHAT, message(content=text) | options, llm.chat(**message(content=text), **options).text))
        else:
            cases.append((TEXT, {"prompt": text} | options, llm.generate(text, **options).text))

    def client(number):
        (path, body, expected), leaves, streams = cases[number * 7 % 25], number % 10 == 0, number % 4 < 2
        body = body | ({"stream": True, "max_tokens": 300, "ignore_eos": True} if leaves else {"stream": streams})
        with closing(send(server.port, path, body)) as connection, connection.getresponse() as response:
            assert response.status == 200
            if leaves:
                assert [response.readline()[:6] for _ in range(3)] == [b"data: ", b"\n", b"data: "]
                return
            answer = response.read().decode()
        *events, end = re.findall("data: (.*)\n\n", answer) if streams else (answer, "[DONE]")
        choices = [json.loads(event)["choices"][0] for event in events]
        texts = (c["text"] if path == TEXT else c["delta" if streams else "message"]["content"] for c in choices)
        assert ("".join(texts), end) == (expected, "[DONE]")

    def memory_after(numbers):
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(client, numbers))
        await_idle(server.port)
        gc.collect()
        pages = Path("/proc/self/statm").read_text().split()[1] if sys.platform == "linux" else 0
        return np.array([sys.getallocatedblocks(), int(pages) * mmap.PAGESIZE])

    warm = memory_after(range(150))
    objects, resident_bytes = memory_after(range(150, 500)) - warm
    assert objects < 700  # A request that was kept would hold dozens.
    assert resident_bytes < 4 << 20
    assert await_idle(server.port)["preemptions"] > 0


def test_the_command_serves_on_loopback_until_it_is_interrupted(tiny, monkeypatch):
    monkeypatch.setenv("BITLATHE_API_KEY", KEY)
    command = [sys.executable, "-m", "bitlathe", "serve", tiny, "--weights", "int4_g32", "--port", "0"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*command, "--sequences", "1"], stderr=subprocess.PIPE, text=True, preexec_fn=restore) as run:
        try:
            line = next(line for line in run.stderr if "..." not in line)
            port = int(re.fullmatch(r"serving .* at http://127\.0\.0\.1:(\d+)/v1\n", line)[1])
            assert call(port, "/v1/models", key="")[0] == 401
            assert call(port, "/v1/models")[1]["data"][0]["id"] == str(tiny)
            with pytest.raises(bl.BitlatheError, match=f"port {port} .* is in use"):
                CliRunner().invoke(app, ["serve", str(tiny), "--port", str(port)], catch_exceptions=False)
            stalled = send(port, TEXT, b"{", **{"Content-Length": "2"})
            body = {"prompt": ["a"] * 200, "max_tokens": 399, "ignore_eos": True, "stream": True}
            with closing(send(port, TEXT, body)) as connection, connection.getresponse() as response:
                response.readline()
                run.send_signal(signal.SIGINT)
                assert b"server_stopping" in response.read()
            with closing(stalled):
                assert (run.wait(60), run.stderr.read()) == (130, "")
        finally:
            run.kill()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "bitlathe.llm.server.listen")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(bl.BitlatheError, match=r"needs uvicorn.*install \"\.\[serve\]"):
        CliRunner().invoke(app, ["serve", "model"], catch_exceptions=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the timeout")
def test_a_client_that_stops_reading_loses_its_place(tiny, monkeypatch, caplog):
    monkeypatch.setattr("bitlathe.llm.server.listen._UNREAD_SECONDS", 1)
    engine = Engine(tiny, Precision.parse("int4_g32"), threads=1)
    with listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # So that the answer overfills the buffers.
        server, port = Server(Service(engine, "tiny", QUEUE), ACCESS, BODY_BYTES), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        body = {"prompt": ["a"] * 4, "max_tokens": 399, "ignore_eos": True, "logprobs": 20, "stream": True}
        try:
            with closing(send(port, TEXT, body)) as connection, connection.getresponse() as response:
                await_idle(port)
                with pytest.raises((ConnectionError, http.client.IncompleteRead)):
                    response.read()
        finally:
            server.should_exit = True
            thread.join()
    assert not caplog.records
