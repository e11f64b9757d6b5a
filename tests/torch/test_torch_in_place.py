"""Writes to part of an input: eager's results, with no copy of the rest."""

import pytest
import torch
import transformers

from bitlathe.torch import native
from tests.support.torch_backend import assert_same, compiled, events  # noqa: F401

AT = torch.tensor([5, 2, 7])


def by_slice(cache, x, at):
    cache[:, :, 2:5] = x


def by_index(cache, x, at):
    cache[:, :, at] = x


def twice(cache, x, at):
    cache.index_copy_(2, at, x)
    cache[:, :, 4:10:2] = x * 2


def through_views(cache, x, at):
    cache[1, :, 1:4] = x[0]
    cache[0].index_copy_(1, at, x[1])


def adding(cache, x, at):
    cache.index_add_(2, at // 4, x)


def reading_first(cache, x, at):
    old = cache.sum(2)
    cache[:, :, at] = x
    return old


def shifting(cache, x, at):
    cache[:, :, 1:] = cache[:, :, :-1] * 2


def by_mask(cache, x, at):
    cache[cache > 0] = 1.0


def adding_before_a_gather(cache, x, at):
    cache.index_add_(2, at, x)
    return cache[:, :, at + 1]


IN_PLACE = by_slice, by_index, twice, through_views, adding
COPIED = reading_first, shifting, by_mask, adding_before_a_gather


@pytest.fixture
def in_place(monkeypatch):
    """For each native subgraph, how many of its inputs are outputs too."""
    counts, lower = [], native.lower_nodes

    def counting(*arguments):
        lowered = lower(*arguments)
        counts.append(len({*lowered.inputs.values()} & {*lowered.outputs.values()}))
        return lowered

    monkeypatch.setattr(native, "lower_nodes", counting)
    return counts


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", [*IN_PLACE, *COPIED])
def test_a_write_to_an_input(write, dynamic, in_place):
    def step(cache, x, at):
        return write(cache, x + 1, at), cache.sum(-1)

    ours = torch.randint(9, (2, 4, 6, 11)).float().transpose(2, 3)
    theirs, run = ours.clone(), compiled(step, dynamic)
    with torch.no_grad():
        for _ in range(2):
            x, version = torch.randint(9, (2, 4, 3, 6)).float(), ours._version
            results, expected = (
                [each for each in f(c, x, AT) if each is not None] for f, c in ((run, ours), (step, theirs))
            )
            assert_same([*results, ours], [*expected, theirs])
            assert ours._version > version
    assert in_place == [int(write in IN_PLACE)]


@pytest.mark.parametrize("write", [by_index, by_slice, adding])
def test_a_call_that_raises_leaves_its_input_as_it_was(write, events):  # noqa: F811
    def step(cache, table, at):
        write(cache, table[:, :, at], at)

    cache = torch.randn(2, 4, 11, 6)
    before = cache.clone()
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(step)(cache, torch.randn(2, 4, 100, 6), torch.tensor([1, 200, 3]))
    assert torch.equal(cache, before)
    events.remove("replay")


def test_a_static_kv_cache_is_written_in_place(in_place):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).eval()
    caches = [transformers.StaticCache(model.config, max_cache_len=16) for _ in range(2)]
    with torch.no_grad():
        for cache in caches:
            model(torch.tensor([[1, 2, 3]]), past_key_values=cache)
        for token in (4, 5):
            sides = zip((compiled(model), model), caches, strict=True)
            ours, theirs = (side(torch.tensor([[token]]), past_key_values=cache).logits for side, cache in sides)
            assert_same(ours, theirs, 1e-5)
    assert in_place == [4]
