"""Our own calls as operators of a compiled graph, and their gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import bitlathe as bl
from bitlathe import lang
from tests.support.torch_backend import compiled, events  # noqa: F401

WEIGHT = bl.quantize(torch.randn(24, 32), "int4_g32")
SETTINGS = {"scale": 2.0}


@lang.function
def rms_norm(x, gain, epsilon=1e-6):
    mean = lang.compute(len(x), lambda i: lang.sum(x.shape[1], lambda j: x[i, j] ** 2) / x.shape[1])
    return lang.compute(x.shape, lambda i, j: x[i, j] * gain[j] * lang.rsqrt(mean[i] + epsilon))


@lang.function
def scaled(x):
    return x * SETTINGS["scale"]


@lang.kernel
def cube(x, y):
    y[lang.program_id(), :] = x[lang.program_id(), :] ** 3


@cube.backward
def _(slopes, x, y):
    return 3 * slopes * x * x, None


@lang.kernel
def put(cache, row, at):
    cache[at[0], :] = row


def cubed(x):
    cube[len(x)](x, y := torch.empty_like(x))
    return y


def block(x, gain):
    y = cubed(bl.linear(rms_norm(x.sin(), gain, epsilon=1e-3), WEIGHT).tanh() * 0.5) + 1
    return bl.einsum("ik,jk->ij", y, y).relu()


def plain_block(x, gain):
    y = (F.linear(F.rms_norm(x.sin(), (32,), gain, 1e-3), WEIGHT.dequantize()).tanh() * 0.5) ** 3 + 1
    return (y @ y.T).relu()


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    slopes = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return y, torch.autograd.grad(y, [x for x in inputs if x.requires_grad], slopes)


@pytest.mark.parametrize("backend", [None, "bitlathe", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_a_block_of_every_kind_of_call(backend, events):  # noqa: F811
    inputs = torch.randn(6, 32), torch.randn(32)
    run = torch.compile(block, backend=backend, fullgraph=True) if backend else block
    assert_close(run(*inputs), plain_block(*inputs))
    assert_close(with_gradients(run, *inputs), with_gradients(plain_block, *inputs), rtol=1e-4, atol=1e-4)
    assert events.count("call") == 3 * (backend == "bitlathe")


def test_neighbours_fuse_into_a_kernel():
    report = bl.explain(lambda x: cubed(x + 1) * 2, example_inputs=[torch.randn(6, 32)])
    assert str(report).count("as it was written") == 1 and "rule" not in str(report)


def test_a_function_brings_what_it_makes_and_the_weights_that_it_captures():
    layer = lang.function(lambda x: bl.linear(x, WEIGHT) + np.arange(24, dtype=np.float32))
    ours, theirs = (
        compiled(lambda x: layer(layer(x).repeat(1, 2)[:, :32])),
        lambda x: F.linear(x, WEIGHT.dequantize()) + torch.arange(24),
    )
    x = torch.randn(3, 32)
    expected = with_gradients(lambda x: theirs(theirs(x).repeat(1, 2)[:, :32]), x)
    assert_close(with_gradients(ours, x), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 2), (True, 1)])
def test_one_graph_serves_every_weight_and_number_of_rows(dynamic, compiles, events):  # noqa: F811
    run = compiled(lambda x, weight: bl.linear(x + 1, weight).relu(), dynamic=dynamic)
    for rows in (3, 5, 9, 4):
        x, weight = torch.randn(2, rows, 32), bl.quantize(torch.randn(24, 32), "int4_g32")
        assert_close(run(x, weight), F.linear(x + 1, weight.dequantize()).relu(), rtol=1e-4, atol=1e-4)
    assert events.count("compile") == compiles


def test_a_function_of_symbolic_sizes_runs_apart(events):  # noqa: F811
    run = torch.compile(lambda x: scaled(x + 1) - 1, backend="bitlathe", dynamic=True)
    for rows in (3, 5, 9):
        assert_close(run(x := torch.randn(rows, 4)), (x + 1) * 2 - 1)
    assert events.count("compile") == 2


def test_what_a_function_reads_is_never_stale(monkeypatch):
    def changing(x):
        SETTINGS["scale"] += 1
        return scaled(x)

    x, table = torch.ones(3), torch.ones(3)
    run = compiled(lambda x: scaled(x + 0))
    for scale in (2.0, 5.0, 2.0):
        monkeypatch.setitem(SETTINGS, "scale", scale)
        assert_close(run(x), x * scale)
    assert [torch.compile(changing, backend="bitlathe")(x)[0] for _ in range(2)] == [3, 4]
    captures = lang.function(lambda x: x * table)
    assert torch.compile(lambda x: (table.add_(1), captures(x))[1], backend="bitlathe")(x)[0] == 2


@pytest.mark.parametrize("backend", ["bitlathe", "aot_eager"])
def test_a_kernel_writes_an_input(backend, monkeypatch):
    def step(cache, row, at):
        put(cache, row + 1, at)
        put(cache, row + 2, at + 1)
        return cache.sum(0)

    cache, run = torch.zeros(5, 4), torch.compile(step, backend=backend, fullgraph=True)
    assert run(cache, torch.ones(4), torch.tensor([1]))[0] == 5
    if backend == "bitlathe":
        monkeypatch.setattr("torch._higher_order_ops.auto_functionalize.clone_preserve_strides", None)
    assert run(cache, torch.zeros(4), torch.tensor([2]))[0] == 5
    assert cache[:, 0].tolist() == [0, 2, 1, 2, 0]


def test_a_kernel_sees_its_own_writes_through_another_argument():
    @lang.kernel
    def running(x, y):
        for i in range(1, len(x)):
            y[i] = y[i] + x[i - 1]

    def sums(x):
        running((y := x + 0)[:], y[:])
        return y

    assert torch.compile(sums, backend="bitlathe")(torch.ones(4)).tolist() == [1, 2, 3, 4]


def test_an_access_out_of_bounds_raises(events):  # noqa: F811
    take = lang.function(lambda x, ids: lang.compute(ids.shape, lambda i: x[ids[i]]))
    run = compiled(lambda x, ids: take(x * 2, ids))
    assert run(torch.arange(4.0), torch.tensor([3, 1])).tolist() == [6, 2]
    with pytest.raises(bl.BitlatheError, match="out of bounds"):
        run(torch.arange(4.0), torch.tensor([4, 1]))
    events.remove("replay")


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def window(x, w):
    return lang.compute((5, 3), lambda i, j: lang.sum(4, lambda r: x[i, 2 * j + r - 1].pad() * w[i, 3 - r]))


def elementary(x, y, f):
    return (
        f.sin(x) * f.cos(y) / f.exp2(x)
        + f.erf(x) * f.tanh(y)
        - f.log2(abs(x) + 1) ** 1.5
        + f.log(y * y + 1) ** (x + 4)
        + x % 0.7
        + f.floor(y)
    )


IDS = torch.tensor([4, 0, 4, 2])
# Each with its twin in PyTorch. They take two matrices of 5 x 6, and the indices.
FUNCTIONS = {
    "softmax": (lambda x, y, _: softmax(x) * y, lambda x, y, _: x.softmax(1) * y),
    "window": (lambda x, y, _: window(x, y), lambda x, y, _: F.conv1d(x, y[:, None, :4].flip(2), None, 2, 1, groups=5)),
    "gather": (
        lambda x, y, ids: lang.compute((4, 6), lambda i, j: x[ids[i], j] * y[0, j]),
        lambda x, y, ids: x[ids] * y[0],
    ),
    "views": (
        lambda x, y, _: x.reshape(3, 10).T[::2] @ y[1:4, ::-1],
        lambda x, y, _: x.reshape(3, 10).T[::2] @ y[1:4].flip(1),
    ),
    "joined": (
        lambda x, y, _: np.concatenate([x, y * x]).var(0),
        lambda x, y, _: torch.cat([x, y * x]).var(0, correction=0),
    ),
    "diagonal": (
        lambda x, y, _: lang.compute(5, lambda i: x[i, i] * y[i // 2, 5]),
        lambda x, y, _: x.diagonal() * y[torch.arange(5) // 2, 5],
    ),
    "triangle": (
        lambda x, y, _: lang.compute(x.shape, lambda i, j: lang.sum(j + 1, lambda k: x[i, k] * y[i, j])),
        lambda x, y, _: x.cumsum(1) * y,
    ),
    "nested": (
        lambda x, y, _: lang.compute(5, lambda i: lang.max(5, lambda j: lang.sum(6, lambda k: x[i, k] * y[j, k])) ** 2),
        lambda x, y, _: (x @ y.T).amax(1) ** 2,
    ),
    "ties": (
        lambda x, y, _: np.minimum(x, x).min(0) + (np.floor(y) + y * 0).max(0) * y[0],
        lambda x, y, _: x.amin(0) + y.floor().amax(0) * y[0],
    ),
    "elementary": (
        lambda x, y, _: lang.compute(x.shape, lambda i, j: elementary(x[i, j], y[i, j], lang)),
        lambda x, y, _: elementary(x, y, torch),
    ),
    "unchosen": (
        lambda x, y, _: lang.compute(x.shape, lambda *i: lang.where(x[i] > 0, lang.sqrt(x[i]), y[i])),
        lambda x, y, _: torch.where(x > 0, x.clamp_min(1e-30).sqrt(), y),
    ),
    "kernel": (lambda x, y, _: (cube[5](x * y, z := lang.empty(x.shape)), z + x)[1], lambda x, y, _: (x * y) ** 3 + x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_derived_gradient_is_pytorch_s(name):
    (ours, theirs), inputs = FUNCTIONS[name], (*torch.randn(2, 5, 6), IDS)
    assert_close(with_gradients(lang.function(ours), *inputs), with_gradients(theirs, *inputs), rtol=1e-4, atol=1e-5)


def test_gradients_of_gradients():
    function = lang.function(lambda x, y: (x @ y.T) ** 2 / np.sqrt(x * x + 1).sum())
    assert torch.autograd.gradgradcheck(
        function, [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    )


def test_a_wrong_backward_is_named():
    @lang.kernel
    def copy(x, y):
        y[:] = x

    copy.backward(lambda slopes, x, y: slopes)
    with pytest.raises(bl.BitlatheError, match=r"backward of copy returned \[\(3,\)\].* each of x \(3,\), y \(3,\)"):
        copy(torch.ones(3, requires_grad=True), torch.ones(3))
