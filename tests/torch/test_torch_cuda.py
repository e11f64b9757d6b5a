"""Graphs of CUDA tensors, traced with PyTorch's fake tensors and run on stand-ins in the fake driver's memory."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from bitlathe.torch.backend import compile_aten
from bitlathe.torch.inspect import traced
from bitlathe.torch.native import Weights
from bitlathe.torch.options import Options
from bitlathe.torch.partition import Fallback, partition
from tests.support.fake_cuda import Library
from tests.support.torch_backend import assert_same, events  # noqa: F401

CARD = torch.device("cuda", 1)
aten = torch.ops.aten


class OnCard:
    """What the back end asks of a tensor."""

    is_cuda, is_cpu, device = True, False, CARD

    def __init__(self, library, tensor):
        self.shape, self.dtype, self.stride = tensor.shape, tensor.dtype, tensor.stride
        self._array = library.array(tensor.numpy(), CARD.index)

    def data_ptr(self):
        return self._array.address

    def cpu(self):
        return torch.from_numpy(self._array.get())

    def __invert__(self):
        return ~self.cpu()


def traced_on_card(function, *tensors):
    with FakeTensorMode():
        return traced(function, [torch.empty(x.shape, dtype=x.dtype, device=CARD) for x in tensors])


def test_kernels_run_on_the_current_stream_and_assert_their_indices(fake, monkeypatch):
    def function(table, indices):
        return F.embedding(indices, table).softmax(-1) * 2

    table, indices, library, asserted = torch.randn(7, 40), torch.tensor([6, 0, 3]), Library(fake), []
    run = compile_aten(Options(fallback=False), traced_on_card(function, table, indices), Weights())
    library.stream = fake.new_stream(CARD.index)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {CARD.index: library.stream}.get, raising=False)
    monkeypatch.setattr(
        torch, "empty_strided", lambda shape, _, dtype, device: OnCard(library, torch.ones(shape, dtype=dtype))
    )
    monkeypatch.setattr(torch, "_assert_async", lambda holds, _: asserted.append(bool(holds)))
    result = run([OnCard(library, table), OnCard(library, indices)])
    assert_same(result.cpu(), function(table, indices), 1e-5)
    run([OnCard(library, table), OnCard(library, indices + 1)])
    assert asserted == [True, False]
    assert set(fake.launches) == {library.stream}


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3),
        lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, 0.0, True, scale=0.3),
        lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, 0.0, True, scale=0.3),
    ],
    ids=["flash", "efficient", "cudnn"],
)
def test_the_rules_for_cudas_forms_of_attention(attend):
    """PyTorch has no CPU kernel for them, but traces them on any device."""
    q, k, v = (torch.randn(1, 6, 2, 8).transpose(1, 2) for _ in range(3))
    module = traced(lambda *x: attend(*x)[0], [q, k, v, bias := torch.randn(1, 2, 6, 6)])
    takes_bias = bool(module.graph.find_nodes(op="placeholder")[3].users)
    expected = (q @ k.mT * 0.3 + bias * takes_bias + torch.full((6, 6), -torch.inf).triu(1)).softmax(-1) @ v
    torch.testing.assert_close(compile_aten(Options(fallback=False), module, Weights())([q, k, v, bias]), expected)


def test_each_device_has_its_own_subgraphs():
    parts = partition(traced_on_card(lambda x: ((x + 1).cpu() * 2, x * 3), torch.ones(4)))
    assert parts.fallbacks == [Fallback("aten._to_copy.default", "its tensors are in different kinds of memory")]
    assert {step.device for step in parts.steps if not isinstance(step, torch.fx.Node)} == {CARD, torch.device("cpu")}
