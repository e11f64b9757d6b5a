"""`linear`, `einsum` and the kernel language on PyTorch's tensors: inside `torch.compile`, and under autograd."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import bitlathe as bl
from bitlathe import lang
from tests.support.commands import python

MATRIX = torch.arange(64.0).view(8, 8) / 64
WEIGHT = bl.quantize(MATRIX, "f32")


@lang.function
def square(x):
    return lang.compute(x.shape, lambda i, j: x[i, j] ** 2)


@lang.kernel
def double(x, y):
    y[:] = 2 * x


@lang.kernel
def halve(x):
    x[:] = x / 2


def filled(kernel, x):
    kernel(x, y := torch.empty_like(x))
    return y


# Each with what it computes.
CALLS = {
    "linear": (lambda x: bl.linear(x, WEIGHT), lambda x: x @ MATRIX.T),
    "bias": (lambda x: bl.linear(MATRIX, WEIGHT, bias=x[0]), lambda x: MATRIX @ MATRIX.T + x[0]),
    "einsum": (lambda x: bl.einsum("mk,nk->mn", MATRIX, x), lambda x: MATRIX @ x.T),
    "function": (square, torch.square),
    "interpreted": (square.interpret, torch.square),
    "procedure": (lambda x: square.procedure(x)(x), torch.square),
    "kernel": (lambda x: filled(double, x), lambda x: 2 * x),
    "kernel's procedure": (lambda x: filled(double.procedure(x, torch.empty_like(x)), x), lambda x: 2 * x),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


DIFFERENTIABLE = "linear", "bias", "einsum", "function"


def check_gradient(name, y, expected, x):
    if name in DIFFERENTIABLE:
        assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (y, expected)), msg=name)
    else:
        with pytest.raises(bl.BitlatheError, match="has no gradient"):
            y.sum().backward()


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("backend", ["bitlathe", "aot_eager"])
def test_calls_run_inside_torch_compile(backend):
    x = torch.randn(8, 8, requires_grad=True)
    for name, (call, reference) in CALLS.items():
        torch._dynamo.reset()
        y = torch.compile(lambda x, call=call: call(x + 1) * 3, backend=backend, fullgraph=name in DIFFERENTIABLE)(x)
        assert_close(y, expected := reference(x + 1) * 3, msg=name)
        check_gradient(name, y, expected, x)


def test_native_calls_are_no_fallbacks():
    def function(x):
        return bl.einsum("ij->ji", bl.linear(square(filled(double, x + 1)), WEIGHT)) - 1

    x = torch.randn(8, 8)
    assert_close(torch.compile(function, backend="bitlathe", options={"fallback": False})(x), function(x))


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_is_never_dropped(name):
    (call, reference), x, other = CALLS[name], torch.randn(8, 8, requires_grad=True), torch.ones((), requires_grad=True)
    assert_close(call(x), reference(x))
    check_gradient(name, x + call(x), x + reference(x), x)
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(bl.BitlatheError, match="no forward-mode"):
        call(forward_ad.make_dual(x.detach(), torch.ones(8, 8)))
    for transform in (torch.func.grad, torch.func.jacfwd):
        with pytest.raises(bl.BitlatheError):
            transform(lambda y: (y + call(y)).sum())(x.detach())
    assert_close(torch.autograd.grad((call(x) * other).sum(), other)[0], reference(x).sum())
    with torch.no_grad():
        assert not call(x).requires_grad
    assert not call(x.detach()).requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_call_is_not_traced_as_a_constant():
    with pytest.raises(bl.BitlatheError, match="would record square as a constant"):
        torch.jit.trace(lambda x: square(x) + x, MATRIX)
    square(MATRIX)
    with pytest.raises(bl.BitlatheError, match="make_fx would record square as a constant"):
        make_fx(lambda x: square(x) + x)(MATRIX)


def test_a_captured_parameter_is_an_input_too():
    layer = nn.Linear(8, 8)
    captures, takes = lang.function(lambda x: x + layer.bias), lang.function(lambda x, module: x + module.bias)
    with torch.no_grad():
        captures(MATRIX), takes(MATRIX, layer)
    for y in (captures(MATRIX), takes(MATRIX, layer), captures.procedure(MATRIX)(MATRIX)):
        assert_close(y, MATRIX + layer.bias)
        with pytest.raises(bl.BitlatheError, match="has no gradient"):
            (y + layer.bias).sum().backward()


def test_a_write_in_place_never_corrupts_a_gradient():
    x = torch.randn(8, 8, requires_grad=True)
    for write in (halve, lambda y: halve(y[2:]), lambda y: double(MATRIX, y)):
        write(y := x + 1)
        with pytest.raises(bl.BitlatheError, match="has no gradient"):
            y.sum().backward()
    y = (x * (saved := torch.ones(8, 8))).sum()
    halve(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_parameter_may_be_updated_but_not_from_another():
    parameter = nn.Parameter(torch.ones(8, 8))
    halve(parameter)
    with pytest.raises(bl.BitlatheError, match=r"double writes to a leaf .*torch\.no_grad"):
        double(nn.Parameter(MATRIX), parameter)
    assert_close(torch.autograd.grad(parameter.square().sum(), parameter)[0], torch.ones(8, 8))


def test_a_kernel_can_be_given_its_gradient():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return square(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * filled(double, *ctx.saved_tensors)

    x = torch.randn(8, 8, requires_grad=True)
    for run in (Square.apply, torch.compile(lambda y: Square.apply(y * 1), backend="bitlathe")):
        assert_close(torch.autograd.grad(run(x).sum(), x)[0], 2 * x)


def test_a_call_imports_neither_pytorch_nor_its_compiler():
    call = "bl.einsum('i,i', x, x); print('torch' in sys.modules, 'torch._dynamo' in sys.modules)"
    code = f"import sys, numpy, bitlathe as bl; x = numpy.ones(2); {call}; import torch; x = torch.ones(2); {call}"
    assert python(code).stdout == "False False\nTrue False\n"
