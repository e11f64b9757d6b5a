"""The scheduler and its pools, with no model. A slot or a state holds the whole prefix that it was computed from."""

import random
from collections import Counter

import pytest

from bitlathe.llm.blocks import Blocks
from bitlathe.llm.pools import ZERO_STATE, PagePool, StatePool
from bitlathe.llm.scheduler import Scheduler
from bitlathe.llm.sequences import Sequence


class Growing(Sequence):
    def __init__(self, prompt, length):
        super().__init__(prompt, shares_prefix=True)
        self.length = length

    @property
    def wanted(self):
        return len(self.tokens) - 1

    @property
    def is_complete(self):
        return len(self.tokens) == self.length


def guessed(chunk):
    tokens = chunk.sequence.tokens + chunk.draft
    assert chunk.tokens == tokens[chunk.start : chunk.end]
    return tokens


def pages_step(chunks, index, cache):
    tables = {chunk: chunk.tables[index] for chunk in chunks}
    held = Counter(block for table in tables.values() for block in table.held)

    def place(table, at):
        assert at // table.pool.page_size >= table.first
        return index, table.held[at // table.pool.page_size - table.first], at % table.pool.page_size

    for chunk, table in tables.items():
        for at in range(chunk.start, chunk.end):
            assert held[place(table, at)[1]] == 1
            cache[place(table, at)] = guessed(chunk)[: at + 1]
    for chunk, table in tables.items():
        first = max(chunk.start + 1 - (table.pool.window or chunk.end), 0)
        assert table.first == first // table.pool.page_size, "what lies behind the window is released"
        assert all(cache[place(table, at)] == guessed(chunk)[: at + 1] for at in range(first, chunk.end))


def states_step(chunks, index, cache):
    held = Counter(block for chunk in chunks for block in chunk.tables[index].held)
    for chunk in chunks:
        table, tokens = chunk.tables[index], guessed(chunk)
        assert ([] if table.source == ZERO_STATE else cache[index, table.source]) == tokens[: chunk.start]
        for at, block in zip(range(chunk.start, chunk.end), table.targets(chunk.end), strict=True):
            assert held[block] == 1
            cache[index, block] = tokens[: at + 1]


def run_step(scheduler, cache, is_dropped=False, drafts=None):
    chunks = scheduler.plan(drafts or {})
    assert {chunk.sequence for chunk in chunks} == set(scheduler.running)
    assert len(chunks) <= scheduler.most_running and bool(chunks) == bool(scheduler.sequences)
    unread = sum(len(chunk.sequence.tokens) - chunk.start for chunk in chunks)
    spare = min(scheduler.step_tokens, unread) - sum(chunk.end - chunk.start for chunk in chunks)
    assert sum(chunk.end - chunk.start for chunk in chunks) <= scheduler.step_tokens
    assert (
        spare == 0
        or (drafts and spare < 0)
        or (spare > 0 and any(getattr(pool, "window", 0) and not pool.free for pool in scheduler.pools))
    )
    for index, pool in enumerate(scheduler.pools):
        held = {block for chunk in chunks for block in chunk.tables[index].held}
        assert len(held) == pool.total - pool.free and held <= set(range(pool.total))
        (pages_step if isinstance(pool, PagePool) else states_step)(chunks, index, cache)
    for chunk in chunks:
        tokens = chunk.sequence.tokens
        assert chunk.start < chunk.end and chunk.picked == (chunk.end >= len(tokens)) + len(chunk.draft)
        for guess in (*chunk.draft, None)[: chunk.picked]:
            tokens.append(sum(tokens[-3:]) % 2)
            if tokens[-1] != guess:
                break
    if not is_dropped:
        scheduler.advance(chunks)
    return chunks


def drain(scheduler, *sequences):
    scheduler.sequences += sequences
    cache = vars(scheduler).setdefault("cache", {})
    return list(iter(lambda: run_step(scheduler, cache), []))


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("longest_draft", [0, 5])
def test_every_sequence_sees_its_own_prefix_and_finishes(is_interrupted, longest_draft, monkeypatch):
    rng, seen, release = random.Random(0), Counter(), Blocks.release

    def interrupted(self, blocks):
        release(self, blocks[: len(blocks) // 2] if (fails := rng.random() < 0.05) else blocks)
        if fails:
            raise KeyboardInterrupt

    if is_interrupted:
        monkeypatch.setattr(Blocks, "release", interrupted)
    for number in range(126):
        total, size = rng.randint(2, 12), rng.randint(1, 4)
        window = PagePool(rng.randint(2, 12), size, rng.randint(1, 9))
        kinds = PagePool(total, size), window, StatePool(rng.randint(1, 8), size)
        pools = [pool for bit, pool in enumerate(kinds) if (number % 7 + 1) >> bit & 1]
        longest = min(pool.longest or 40 for pool in pools)
        scheduler, cache, everyone = Scheduler(pools, rng.randint(1, 12), rng.randint(1, 6)), {}, []
        for step in range(5000):
            if step < 60 and rng.random() < 0.4:
                stem = rng.choice(everyone).tokens[: rng.randrange(longest)] if everyone else []
                prompt = [*stem, *(rng.randrange(2) for _ in range(rng.randint(1, 8)))][:longest]
                everyone.append(Growing(prompt, rng.randint(len(prompt), longest + 1)))
                scheduler.sequences.append(everyone[-1])
            if everyone and rng.random() < 0.05:
                rng.choice(everyone).is_cancelled = True
            room = {each: min(each.length - len(each.tokens) - 1, longest_draft) for each in scheduler.running}
            drafts = {each: rng.choices([0, 1], k=rng.randint(1, most)) for each, most in room.items() if most > 0}
            try:
                if not run_step(scheduler, cache, is_interrupted and rng.random() < 0.02, drafts) and step >= 60:
                    break
            except KeyboardInterrupt:
                seen["interrupts"] += 1
        assert all(sequence.is_over for sequence in everyone) and all(pool.free == pool.total for pool in pools)
        seen.update(preemptions=scheduler.preemptions, hits=sum(bool(sequence.reused) for sequence in everyone))
    assert seen["preemptions"] > 100 and seen["hits"] > 100 and (seen["interrupts"] > 20) == is_interrupted


def test_a_long_prompt_costs_a_stream_no_step_and_holds_no_short_prompt_up():
    scheduler = Scheduler([PagePool(100, 4)], 16, 8)
    stream, long, short = Growing([1], 40), Growing([2] * 200, 201), Growing([3] * 5, 6)
    steps = [
        {chunk.sequence: chunk.end - chunk.start for chunk in step} for step in drain(scheduler, stream, long, short)
    ]
    assert steps[:2] == [{stream: 1, short: 5, long: 10}, {stream: 1, long: 15}]
    assert [step[stream] for step in steps] == [1] * 39


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_prompts_that_arrive_together_compute_their_common_prefix_once(is_hybrid):
    sequences = [Growing([7] * 40 + [own], 42) for own in range(5)]
    steps = drain(Scheduler(hybrid() if is_hybrid else [PagePool(100, 4)], 16, 8), *sequences)
    assert sum(chunk.end - chunk.start for step in steps for chunk in step) == 40 + 5


def test_the_least_recent_prefix_is_evicted_from_its_end():
    scheduler = Scheduler([PagePool(6, 2)], 16, 8)

    def reused(token, length):
        drain(scheduler, sequence := Growing([token] * length, length + 1))
        return sequence.reused

    assert [reused(1, 5), reused(2, 5), reused(1, 5), reused(3, 5), reused(1, 5), reused(2, 5)] == [0, 0, 4, 0, 4, 2]


def hybrid():
    return [PagePool(400, 4), PagePool(400, 4, 6), StatePool(8, 4)]


def test_a_window_takes_a_few_pages_however_long_the_sequence_is():
    (pool,) = pools = [PagePool(3, 4, 6)]
    steps = drain(Scheduler(pools, 16, 8), sequence := Growing([1] * 200, 300))
    assert pool.longest is None and sequence.is_complete and len(steps) <= 50 + 100 and PagePool(2, 4, 6).longest == 8


def test_a_recurrent_model_resumes_after_a_reply_or_before_it_or_where_prompts_have_parted():
    scheduler = Scheduler(hybrid(), 16, 8)

    def reused(prompt, reply=1):
        drain(scheduler, sequence := Growing(prompt, len(prompt) + reply))
        return sequence.reused

    drain(scheduler, first := Growing([2] * 50, 150))
    assert len(scheduler.pools[-1].remembered) == 2, "each snapshot of the reply replaces the one before"
    assert [reused([*first.tokens, 3]), reused([2] * 45 + [3] * 30)] == [148, 32]
    assert [reused([2] * 13 + [own] * 40) for own in (4, 5)] == [0, 12]
