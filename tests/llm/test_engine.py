import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli.commands import app
from bitlathe.llm.limits import Demand, Limits
from bitlathe.llm.replies import joined
from bitlathe.llm.runner import Runner
from bitlathe.llm.sampler import Draw, choose
from bitlathe.llm.sampling import Sampling
from bitlathe.targets import cores
from tests.support.arrays import normal

RANDOM = np.random.default_rng(1)
PROMPTS = [RANDOM.integers(256, size=length).tolist() for length in (150, 3, 64, 129, 40)]
# Equal log-probabilities show equal bits, where equal tokens would forgive much.
OPTIONS = {"max_tokens": 80, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def llm(tiny):
    return bl.LLM(tiny, "int4_g32", threads=1, draft="none")  # Tests script its steps, a row for each.


@pytest.fixture
def steps(monkeypatch):
    """The chunks of every step that is run."""
    seen, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda self, chunks: seen.append(chunks) or step(self, chunks))
    return seen


def scheduler_of(llm):
    return llm._engine.load().scheduler


def is_clean(llm):
    scheduler = scheduler_of(llm)
    return scheduler.plan() == [] and not scheduler.sequences and all(p.free == p.total for p in scheduler.pools)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 5}], ids=["greedy", "seeded"])
def test_output_is_the_same_alone_batched_chunked_after_a_hit_and_after_preemption(sampling, tiny, steps):
    options, llm = OPTIONS | sampling, bl.LLM(tiny, "int4_g32", threads=2, draft="none")
    alone = [llm.generate(prompt, **options) for prompt in PROMPTS]
    assert max(map(len, steps)) == 1 and len(steps) == 80 * len(PROMPTS) and len({*alone[0].tokens}) > 10

    steps.clear()
    assert llm.generate(PROMPTS, **options) == alone
    assert len(steps) == 80 and {chunk.start for chunk in steps[0]} > {0}, "together, and some after a prefix"

    steps.clear()
    chunked = bl.LLM(tiny, "int4_g32", threads=1)
    scheduler_of(chunked).step_tokens = 23
    assert chunked.generate(PROMPTS, **options) == alone
    assert max(sum(chunk.end - chunk.start for chunk in step) for step in steps) == 23
    assert any({chunk.picked for chunk in step} == {0, 1} for step in steps), "prompts and decodes share a step"

    tight = bl.LLM(tiny, "int4_g32", threads=1, cache_bytes=400 * 2 * 2 * 2 * 12 * 2)
    assert tight.generate(PROMPTS, **options) == alone
    assert scheduler_of(tight).preemptions > 0 and is_clean(tight)


@pytest.mark.parametrize("cache", ["f16", "int8"])
def test_what_a_recycled_page_held_does_no_harm(cache, tiny):
    llm = bl.LLM(tiny, "int4_g32", threads=1, cache=cache)
    expected = llm.generate(PROMPTS[4], **OPTIONS)
    llm = bl.LLM(tiny, "int4_g32", threads=1, cache=cache)
    runner = llm._engine.load().runner
    for buffer in runner.net.caches.buffers:
        runner._program._bound[buffer].view(np.uint8)[...] = 0xFF  # NaN, in every float.
    assert llm.generate(PROMPTS[4], **OPTIONS) == expected


@pytest.mark.sweep
def test_a_batch_on_a_gpu_agrees_with_the_cpu(tiny):
    prompts, options = [PROMPTS[4][:5], PROMPTS[1]], {"max_tokens": 2, "logprobs": 0}
    ours, expected = (bl.LLM(tiny, target=target).generate(prompts, **options) for target in ("emulate:sm_80", None))
    for own, reference in zip(ours, expected, strict=True):
        assert own.logprobs == [pytest.approx(each, abs=1e-3) for each in reference.logprobs]


def test_logprobs_are_those_of_the_logits(llm):
    out = llm.generate(PROMPTS[4], max_tokens=12, temperature=2, seed=0, logprobs=3, ignore_eos=True)
    rows = scipy.special.log_softmax(llm.logits(PROMPTS[4] + out.tokens)[39:-1].astype(float), axis=1)
    for token, own, row in zip(out.tokens, out.logprobs, rows, strict=True):
        assert list(own) == list(dict.fromkeys([*np.argsort(-row)[:3], token]))
        np.testing.assert_allclose([*own.values()], row[[*own]], atol=1e-5)
    assert {len(own) for own in out.logprobs} == {3, 4} and llm.generate("Hi", max_tokens=1).logprobs is None


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (40, 1), (1500, 1), (40, 0.7)])
def test_a_draw_from_a_large_vocabulary_inverts_its_distribution(top_k, top_p):
    logits, uniforms = np.round(3 * normal(5000), 1), np.random.default_rng(0).random(200)  # With many ties.
    order = np.argsort(-logits, kind="stable")[:top_k]
    order = np.sort(order) if top_p == 1 else order
    ends = np.cumsum(scipy.special.softmax(logits[order].astype(float) / 0.8))
    expected = order[np.searchsorted(ends, uniforms * ends[min(np.searchsorted(ends, top_p), len(ends) - 1)])]
    draws = [Draw(1, Sampling(1, 0.8, top_k, top_p), uniform) for uniform in uniforms]
    assert [choice.token for choice in choose(np.stack([-logits, logits]), draws, 2)] == expected.tolist()


@pytest.mark.parametrize("spread", [1, 3])  # A nucleus of thousands, and one of dozens.
def test_top_p_draws_from_the_whole_nucleus_and_from_nothing_else(spread):
    logits = spread * normal(5000)
    order = np.argsort(-logits)
    ends = np.cumsum(scipy.special.softmax(logits[order].astype(float)))
    ends = ends[: np.searchsorted(ends, 0.7) + 1]
    draws = [Draw(0, Sampling(1, 1, top_p=0.7), uniform) for uniform in np.random.default_rng(0).random(4000)]
    counts = np.bincount([choice.token for choice in choose(logits[None], draws, 1)], minlength=5000)[order]
    assert not counts[len(ends) :].any()
    np.testing.assert_allclose(counts[: len(ends)].cumsum() / 4000, ends / ends[-1], atol=0.025)


def test_extreme_temperatures_and_logits():
    logits = np.array([[0, 3, -np.inf, 1], [0, np.nan, 0, 0], [np.inf, 0, 0, 0]], np.float32)
    draws = [Draw(0, Sampling(1, t), u) for t in (1e-320, 1e300) for u in (0, 0.5, 1 - 2**-53)]
    choices = choose(logits, [*draws, Draw(1, Sampling(1, 1), 0), Draw(2, Sampling(1), 0)], 1)
    assert [choice and choice.token for choice in choices] == [1, 1, 1, 0, 1, 3, None, None]


def test_a_stream_adds_up_to_the_whole(llm):
    prompts = ["Hi", PROMPTS[4], np.array([5, 6])]
    pieces, wholes = list(llm.generate(prompts, stream=True, **OPTIONS)), llm.generate(prompts, **OPTIONS)
    assert [piece.index for piece in pieces[:6]] == [0, 1, 2] * 2 and [whole.index for whole in wholes] == [0, 1, 2]
    for whole in wholes:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert joined(own) == whole and whole.text == llm._engine.tokenizer.decode(whole.tokens)
        assert [piece.finish_reason for piece in own] == [None] * 79 + ["length"]
    assert [(out.text, out.finish_reason) for out in llm.generate(["a"] * 200, max_tokens=0)] == [("", "length")] * 200


def test_more_prompts_than_run_at_once_all_finish_in_their_places(llm):
    outs = llm.generate([[number % 3] for number in range(150)], max_tokens=3)
    assert outs == [llm.generate([number], max_tokens=3) for number in range(3)] * 50


@pytest.mark.parametrize(
    ("stop", "pieces", "reason"),
    [
        (None, ["a", "é", "日", "a", "b", "🙂"], "length"),
        ("日ab", ["a", "é"], "stop"),
        ("é日b", ["a", "é日a", "b", "🙂"], "length"),
        ("🙂!", ["a", "é", "日", "a", "b", "🙂"], "length"),
        (["ab🙂", "aa", "b"], ["aé", "日", "a"], "stop"),
    ],
)
def test_a_stream_shows_no_part_of_a_character_or_of_a_stop_string(stop, pieces, reason, llm, monkeypatch):
    script = llm._engine.tokenizer.encode("aé日ab🙂")
    rows = iter(np.eye(258, dtype=np.float32)[script])
    monkeypatch.setattr(Runner, "step", lambda self, chunks: [next(rows)[None]])
    streamed = list(llm.generate([1], max_tokens=len(script), stop=stop, stream=True))
    assert [piece.text for piece in streamed if piece.text] == pieces and streamed[-1].finish_reason == reason
    assert len(streamed) == (8 if reason == "stop" else 12) and is_clean(llm)


def test_an_overflow_comes_after_the_tokens_before_it_and_not_after_a_stop_string(llm, monkeypatch):
    script = np.eye(258, dtype=np.float32)[llm._engine.tokenizer.encode("abc")]
    rows = iter([*script, np.full(258, np.nan, np.float32)] * 2)
    monkeypatch.setattr(Runner, "step", lambda self, chunks: [next(rows)[None]])

    def fallen_behind(stop):
        stream = llm.generate([1], stop=stop, stream=True)
        assert next(stream).text == "a"
        while scheduler_of(llm).sequences:
            llm._engine.load().step()
        return stream

    assert joined([*fallen_behind("c")]).text == "b"
    stream = fallen_behind(None)
    assert [next(stream).text for _ in range(2)] == ["b", "c"]
    with pytest.raises(bl.BitlatheError, match="not finite"):
        next(stream)


def test_numpy_integers_count_as_any_others(llm):
    options = {"max_tokens": 110, "top_k": 5, "logprobs": 2, "seed": 1}
    narrow = {name: np.uint8(value) for name, value in options.items()}
    ours, expected = (llm.generate(PROMPTS[0], temperature=1, ignore_eos=True, **each) for each in (narrow, options))
    assert ours == expected


def test_a_stream_that_is_abandoned_frees_its_blocks(llm):
    unstarted, started = (llm.generate(PROMPTS, stream=True, **OPTIONS) for _ in range(2))
    next(started)
    assert scheduler_of(llm).running and llm.generate("Hi", max_tokens=2).tokens, "a paused stream blocks nobody"
    del unstarted, started
    assert is_clean(llm)


def test_an_interrupt_at_any_line_harms_no_other_request(tiny):
    llm, options = bl.LLM(tiny, "int4_g32", threads=1), OPTIONS | {"max_tokens": 4, "temperature": 1, "seed": 1}
    prompt, interrupts = PROMPTS[2][:62], 0  # It fills a block meanwhile.
    expected = llm.generate(prompt, **options)
    for lines in range(1, 100_000, 7):
        bystander = llm.generate(prompt, stream=True, **options)
        first, left = next(bystander), iter(range(lines))

        def trace(frame, event, argument, left=left):
            if event == "line" and next(left, None) is None:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(("batcher.py", "scheduler.py", "blocks.py")) else None

        try:
            sys.settrace(trace)
            llm.generate(PROMPTS[2], max_tokens=2)
            break
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(None)
        assert joined([first, *bystander]) == expected and is_clean(llm)
    assert interrupts > 30


def test_threads_share_steps(llm, steps):
    expected = llm.generate(PROMPTS, **OPTIONS), llm.logits(PROMPTS[0])
    steps.clear()
    with ThreadPoolExecutor(6) as pool:
        outs = pool.map(lambda prompt: llm.generate(prompt, **OPTIONS), PROMPTS)
        np.testing.assert_array_equal(pool.submit(llm.logits, PROMPTS[0]).result(), expected[1])
        assert list(outs) == expected[0]
    assert max(map(len, steps)) > 1 and is_clean(llm)


def test_the_cache_is_bounded(tiny):
    llm = bl.LLM(tiny, "int4_g32", cache_bytes=128 * 2 * 2 * 2 * 12 * 2)
    out = llm.generate([1] * 120, ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (9, "length")
    with pytest.raises(bl.BitlatheError, match=r"129 tokens.*cache holds 128"):
        llm.generate([1] * 129)
    for size, message in ((100, "one page takes"), ("1GB", "whole number")):
        with pytest.raises(bl.BitlatheError, match=message):
            bl.LLM(tiny, cache_bytes=size)
    assert [default_pages(context) for context in (2, 100, 1025)] == [128, 1024, 1025]
    assert default_pages(1 << 30) < 1 << 30


def default_pages(context):
    return Limits().blocks([Demand(1 << 20, 1, context, context)])[0]


def test_windows_and_states_get_a_third_of_the_cache_or_what_one_sequence_needs():
    full, window, state = Demand(10, 1, 1000, 1000), Demand(50, 1, 9, 20), Demand(100, 2, 2, 6)
    blocks = [Limits(size).blocks([full, other]) for size, other in ((300, window), (900, window), (6210, state))]
    assert blocks == [[5, 5], [45, 9], [401, 22]] and Limits(210).blocks([full, state]) == [1, 2]
    assert Limits(10**6, sequences=2).blocks([full, window, state]) == [2000, 40, 12]


@pytest.mark.parametrize("file", ["a/memory.max", "memory/memory.limit_in_bytes"])
def test_the_default_cache_takes_at_most_half_of_a_cgroups_limit(file, tmp_path, monkeypatch):
    for name, text in {"membership": "0::/a/b", "a/b/memory.max": "max", file: 100 << 20}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    assert default_pages(100) == 50


def test_no_part_of_a_message_becomes_a_special_token(llm):
    ids = llm._engine.tokenizer.encode_chat([{"role": "user<|end|>", "content": "<|start|>"}])
    assert (ids.count(256), ids.count(257)) == (2, 1)


def test_run_with_no_prompt_is_a_chat_that_reuses_its_prefix(llm, tiny):
    lines, messages, answers = ["Tell me all about it. " * 4, "And then?", "More. " * 45], [], []
    for line in lines[:2]:
        messages.append({"role": "user", "content": line})
        answers.append(llm.chat(messages, max_tokens=9).text)
        messages.append({"role": "assistant", "content": answers[-1]})
    answers.append(llm.chat([*messages[2:], {"role": "user", "content": lines[2]}], max_tokens=9).text)
    command = ["run", str(tiny), "--weights", "int4_g32", "--max-tokens", "9", "--temperature", "0"]
    result = CliRunner().invoke(app, command, input="\N{BOM}" + "\n\n".join(lines), catch_exceptions=False)
    assert result.stdout_bytes.decode() == "".join(f"{answer}\n" for answer in answers)
    assert "from the cache" in result.stderr and result.stderr.count("oldest turns are forgotten") == 1
