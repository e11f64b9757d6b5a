"""The scheduler and the blocks, with no model. A slot of the cache holds the whole prefix that it was computed from."""

import random
from collections import Counter

import pytest

from bitlathe.llm.blocks import Blocks
from bitlathe.llm.scheduler import Scheduler
from bitlathe.llm.sequences import Sequence


class Colliding(int):
    def __hash__(self):
        return 0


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


def run_step(scheduler, cache):
    chunks, size = scheduler.plan(), scheduler.blocks.size
    held = Counter(block for sequence in scheduler.sequences for block in sequence.blocks)
    assert len(held) == scheduler.blocks.total - scheduler.blocks.free and set(held) <= set(
        range(scheduler.blocks.total)
    )
    assert {chunk.sequence for chunk in chunks} == {sequence for sequence in scheduler.sequences if sequence.blocks}
    assert len(chunks) <= scheduler.most_running and bool(chunks) == bool(scheduler.sequences)
    unread = sum(len(chunk.sequence.tokens) - chunk.start for chunk in chunks)
    assert sum(chunk.end - chunk.start for chunk in chunks) == min(scheduler.step_tokens, unread)
    for chunk in chunks:
        sequence = chunk.sequence
        assert chunk.start < chunk.end and chunk.picked == (chunk.end == len(sequence.tokens))
        for position in range(chunk.start, chunk.end):
            assert held[sequence.blocks[position // size]] == 1
            cache[sequence.blocks[position // size], position % size] = sequence.tokens[: position + 1]
    for chunk in chunks:
        tokens, blocks = chunk.sequence.tokens, chunk.sequence.blocks
        assert all(cache[blocks[at // size], at % size] == tokens[: at + 1] for at in range(chunk.end))
        tokens += [Colliding(sum(tokens[-3:]) % 2)] * chunk.picked
    scheduler.advance(chunks)
    return chunks


def drain(scheduler, *sequences):
    scheduler.sequences += sequences
    cache = vars(scheduler).setdefault("cache", {})
    return list(iter(lambda: run_step(scheduler, cache), []))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_every_sequence_sees_its_own_prefix_and_finishes(is_interrupted, monkeypatch):
    rng, seen, release = random.Random(0), Counter(), Blocks.release

    def interrupted(self, blocks):
        release(self, blocks[: len(blocks) // 2] if (fails := rng.random() < 0.05) else blocks)
        if fails:
            raise KeyboardInterrupt

    if is_interrupted:
        monkeypatch.setattr(Blocks, "release", interrupted)
    for _ in range(120):
        total, size = rng.randint(2, 12), rng.randint(1, 4)
        scheduler, cache, everyone = Scheduler(Blocks(total, size), rng.randint(1, 12), rng.randint(1, 6)), {}, []
        for step in range(5000):
            if step < 60 and rng.random() < 0.4:
                stem = rng.choice(everyone).tokens[: rng.randrange(total * size)] if everyone else []
                prompt = [*stem, *(Colliding(rng.randrange(2)) for _ in range(rng.randint(1, 8)))][: total * size]
                everyone.append(Growing(prompt, rng.randint(len(prompt), total * size + 1)))
                scheduler.sequences.append(everyone[-1])
            if everyone and rng.random() < 0.05:
                rng.choice(everyone).is_cancelled = True
            try:
                if not run_step(scheduler, cache) and step >= 60:
                    break
            except KeyboardInterrupt:
                seen["interrupts"] += 1
        assert all(sequence.is_over for sequence in everyone) and scheduler.blocks.free == total
        seen.update(preemptions=scheduler.preemptions, hits=sum(bool(sequence.reused) for sequence in everyone))
    assert seen["preemptions"] > 100 and seen["hits"] > 100 and (seen["interrupts"] > 20) == is_interrupted


def test_a_long_prompt_costs_a_stream_no_step_and_holds_no_short_prompt_up():
    scheduler = Scheduler(Blocks(100, 4), 16, 8)
    stream, long, short = Growing([1], 40), Growing([2] * 200, 201), Growing([3] * 5, 6)
    steps = [
        {chunk.sequence: chunk.end - chunk.start for chunk in step} for step in drain(scheduler, stream, long, short)
    ]
    assert steps[:2] == [{stream: 1, short: 5, long: 10}, {stream: 1, long: 15}]
    assert [step[stream] for step in steps] == [1] * 39


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    sequences = [Growing([7] * 40 + [own], 42) for own in range(5)]
    steps = drain(Scheduler(Blocks(100, 4), 16, 8), *sequences)
    assert sum(chunk.end - chunk.start for step in steps for chunk in step) == 40 + 5


def test_the_least_recent_prefix_is_evicted_from_its_end():
    scheduler = Scheduler(Blocks(6, 2), 16, 8)

    def reused(token, length):
        drain(scheduler, sequence := Growing([token] * length, length + 1))
        return sequence.reused

    assert [reused(1, 5), reused(2, 5), reused(1, 5), reused(3, 5), reused(1, 5), reused(2, 5)] == [0, 0, 4, 0, 4, 2]
