"""A call that is made again takes a short path, which must see all that the first one did."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import bitlathe as bl
from bitlathe import lang
from bitlathe.backends.registry import backend_for
from bitlathe.errors import BitlatheError
from bitlathe.frontends import weight as weight_module
from bitlathe.frontends.placement import Placement
from bitlathe.targets.host import describe_target

LIBRARIES = pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["NumPy", "PyTorch"])


@lang.kernel
def difference(a, gain: lang.f32, b, y, shift=0):
    y[:] = a[:] * gain - b[:] + shift


def vectors(count, wrap=np.asarray, seed=0):
    return [wrap(row.copy()) for row in np.random.default_rng(seed).integers(-9, 9, (count, 24)).astype("f")]


@pytest.fixture
def long_calls(monkeypatch):
    calls, run = [], Placement.run
    monkeypatch.setattr(Placement, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    return calls


@LIBRARIES
@pytest.mark.parametrize("is_procedure", [False, True])
def test_a_kernel_reads_its_own_arrays_numbers_and_constants(wrap, is_procedure, long_calls):
    run = difference.procedure(*vectors(1), 2.0, *vectors(2), shift=1) if is_procedure else difference
    for seed, gain in enumerate([2.0, 3.0] * 3):
        a, b, y = vectors(3, wrap, seed)
        run(a, gain, y=y, b=b, shift=1)
        gc.collect(0)
        assert (y == a * gain - b + 1).all()
    assert len(long_calls) <= 2
    difference(a, gain, y=y, b=b, shift=5)
    assert (y == a * gain - b + 5).all()


@LIBRARIES
def test_one_array_under_two_names_is_not_remembered_as_two(wrap):
    a, b, y = vectors(3, wrap)
    difference(b=a, a=a, gain=7.0, y=y)
    for _ in range(2):
        difference(b=b, a=a, gain=7.0, y=y)
        assert (y == a * 7 - b).all()
    wanted = a * 7 - b
    difference(b=b, a=a, gain=7.0, y=a)
    assert (a == wanted).all()


@LIBRARIES
def test_an_overlap_is_refused_after_calls_without_one(wrap):
    memory, (b,) = wrap(np.ones(60, "f")), vectors(1, wrap)
    for _ in range(2):
        difference(memory[:24], 1.0, b, memory[24:48])
    with pytest.raises(BitlatheError, match="overlaps"):
        difference(memory[:24], 1.0, b, memory[23:47])


def test_a_read_only_array_is_refused_after_calls_with_others():
    a, b, y = vectors(3)
    for _ in range(2):
        difference(a, 1.0, b, y)
    y.flags.writeable = False
    with pytest.raises(BitlatheError, match="read-only"):
        difference(a, 1.0, b, y)


def test_autograd_hears_of_every_write():
    a, b, y = vectors(3, torch.from_numpy)
    difference(a, 1.0, b, y)
    loss = (torch.ones(24, requires_grad=True) * y).sum()
    difference(b, 1.0, a, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_index_is_checked_at_every_call():
    take = lang.function(lambda x, ids: lang.compute(ids.shape, lambda i: x[ids[i]]))
    for _ in range(2):
        assert take(np.arange(4.0), np.array([3, 1])).tolist() == [3, 1]
    with pytest.raises(BitlatheError, match=r"bounds|range"):
        take(np.arange(4.0), np.array([4, 1]))


def test_a_function_follows_its_weight_and_its_state_and_keeps_no_weight_alive(long_calls):
    state, x = {"shift": 1}, np.ones((2, 32), "f")
    both = lang.function(lambda x, w: (bl.linear(x, w) + state["shift"], x * 2))
    weights = [bl.quantize(np.full((8, 32), value, "f"), "f16") for value in (1, 2)]
    for state["shift"] in (1, 1, 4, 4):
        for value, weight in enumerate(weights, 1):
            y, doubled = both(x, weight)
            assert (y == 32 * value + state["shift"]).all() and (doubled == 2).all()
    assert len(long_calls) == 4
    last = weakref.ref(weight)
    del weights, weight
    assert last() is None


def test_gradients_of_gradients_match_eager_mode():
    def cubed(x):
        return x * x * x

    x, ours = torch.arange(5.0, requires_grad=True), lang.function(cubed)
    for _ in range(2):
        (slope,) = torch.autograd.grad(ours(x).sum(), x, create_graph=True)
        assert torch.equal(torch.autograd.grad(slope.sum(), x)[0], 6 * x)


def test_a_weight_keeps_the_planes_that_the_first_of_two_threads_packed(monkeypatch):
    """A remembered call holds their addresses."""
    weight, repacked, first = bl.quantize(np.ones((8, 32), "f"), "f16"), weight_module._repacked, []
    packing = backend_for(describe_target("emulate:sm_86")).packing(weight.shape, weight.format)

    def overtaken(*arguments):
        monkeypatch.undo()
        first.append(weight_module.packed_planes(*arguments))
        return repacked(*arguments)

    monkeypatch.setattr(weight_module, "_repacked", overtaken)
    assert weight_module.packed_planes(weight, packing) is first[0]


def test_a_gradient_of_zeros_that_has_no_memory_is_read_as_zeros():
    """The backward pass of `sgn` gives one."""
    squared, x = lang.function(lambda x: x * x), torch.ones(4, requires_grad=True)
    for after, slope in [(torch.sgn, 0), (torch.exp, 2 * np.e), (torch.sgn, 0)]:
        assert torch.autograd.grad(after(squared(x)).sum(), x)[0].tolist() == pytest.approx([slope] * 4)


def test_tensors_with_no_memory_are_refused_after_calls_with_others():
    layer, x = partial(bl.linear, weight=bl.quantize(np.ones((8, 32), "f"), "f16")), torch.ones(2, 32)
    layer(x)
    with pytest.raises(BitlatheError, match="cannot be read"):
        torch.func.functionalize(layer)(x)
    with pytest.raises(BitlatheError, match="cannot be read"):
        torch.func.grad(lambda gain: (gain * layer(x)).sum())(torch.tensor(1.0))
    with pytest.raises(BitlatheError, match="cannot be read"), FakeTensorMode(allow_non_fake_inputs=True):
        layer(x)


def test_a_call_that_spells_out_the_default_target_is_repeated(long_calls):
    doubled, (x,) = lang.function(lambda x: x * 2), vectors(1)
    for _ in range(3):
        assert (doubled(x, target=None) == x * 2).all()
    assert len(long_calls) == 1
