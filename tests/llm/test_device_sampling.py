"""Sampling from logits that stay on a GPU gives the host's tokens, and copies only what it needs."""

import numpy as np
import pytest

from bitlathe.backends.gpu.program import device_of
from bitlathe.llm.device_output import DeviceOutput
from bitlathe.llm.sampler import Draw, choose
from bitlathe.llm.sampling import Sampling
from bitlathe.targets.host import find_target
from tests.support.gpus import NEWEST
from tests.support.sampling import sweep_over


@pytest.fixture
def copied(monkeypatch):
    """The bytes of each copy from the GPU."""
    device, sizes = device_of(find_target(NEWEST)), []
    read = device.read
    monkeypatch.setattr(device, "read", lambda at, into, stream: (sizes.append(into.nbytes), read(at, into, stream)))
    return sizes


def on_device(logits):
    device = device_of(find_target(NEWEST))
    output = DeviceOutput(device, logits.shape[1])
    memory = output.resized(len(logits))
    with device.current(0):
        device.upload(logits, 0, memory.owner)
    return output


def logits_with_ties(rows, vocabulary):
    """Few distinct values, so that ties fall across every cut. Zeros of both signs are the largest of the first row."""
    logits = np.round(np.random.default_rng(0).normal(0, 4, (rows, vocabulary))).astype(np.float32) / 2
    logits[0], logits[:, ::7] = np.minimum(logits[0], 0), -np.inf
    return logits


@sweep_over(("vocabulary", "top_k"), [(300, 64), (9001, 40), (20, 19), (20, 20), (200, 65), (200, 129)])
def test_tokens_are_those_of_the_host(vocabulary, top_k):
    logits, uniforms = logits_with_ties(2, vocabulary), np.linspace(0, 1, 50, endpoint=False)
    samplings = [Sampling(1), Sampling(1, 1, 1), Sampling(1, 0.7, 5, 0.9), Sampling(1, 1e-3, top_k)]
    samplings += [Sampling(1, 5, top_k), Sampling(1, 2, top_k, 0.8), Sampling(1, 1), Sampling(1, 1, 5, logprobs=3)]
    draws = [Draw(row, sampling, uniform) for row in (1, 0) for sampling in samplings for uniform in uniforms]
    assert choose(on_device(logits), draws, 1) == choose(logits, draws, 1)


def test_only_the_rows_that_need_every_logit_are_copied(copied):
    logits = logits_with_ties(4, 5000)
    logits[2, 4999], logits[3] = np.nan, -np.inf
    output, greedy = on_device(logits), [Draw(row, Sampling(1), 0) for row in range(4)]
    choices = choose(output, greedy, 1)
    assert [choice and choice.token for choice in choices] == [*logits[:2].argmax(axis=1), None, None]
    assert copied == [4 * 8]
    draws = [greedy[0], Draw(1, Sampling(1, logprobs=2), 0)]
    assert choose(output, draws, 1) == choose(logits, draws, 1)
    assert copied[1:] == [4 * 8, logits[1].nbytes]
