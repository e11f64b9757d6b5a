"""Transposed convolutions and the gradients of windows. Small integers make every sum exact, in any order."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bitlathe as bl
from tests.support.torch_backend import assert_same, compiled, events, follows_eager  # noqa: F401

DYNAMIC = pytest.param({"dynamic": True}, marks=pytest.mark.sweep)


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    y = function(*inputs)
    slopes = (torch.arange(y.numel()) % 5 - 2.0).view(y.shape)
    return [each.contiguous() for each in (y.detach(), *torch.autograd.grad(y, inputs, slopes))]


def pairs(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


@settings(max_examples=10)
@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.sampled_from([1, 2]), st.booleans())
def test_a_convolution_and_its_gradients(taps, stride, padding, dilation, groups, is_transposed):
    def function(x, w, bias):
        if is_transposed:
            return F.conv_transpose2d(x, w, bias, stride, padding, (stride[0] - 1, 0), groups, dilation)
        return F.conv2d(x, w, bias, stride, padding, dilation, groups)

    torch._dynamo.reset()
    w = integers(4, 6 // groups, *taps) if is_transposed else integers(6, 4 // groups, *taps)
    inputs = integers(2, 4, 7, 10), w, integers(6)
    for ours, eager in zip(with_gradients(compiled(function), *inputs), with_gradients(function, *inputs), strict=True):
        assert torch.equal(ours, eager)


def test_a_nan_reaches_only_the_outputs_that_its_taps_do():
    x = integers(1, 2, 9)
    x[0, 1, 4] = math.nan
    result = compiled(lambda x, w: F.conv_transpose1d(x, w, stride=2))(x, torch.ones(2, 1, 3))
    assert result.isnan().nonzero()[:, 2].tolist() == [8, 9, 10]


@pytest.mark.parametrize("options", [DYNAMIC, {"freeze": True}, {"target": "emulate:sm_80"}], ids=str)
def test_an_encoder_and_decoder(options):
    layers = nn.Conv3d(2, 4, 3, 2, 1), nn.MaxPool3d(2), nn.ConvTranspose3d(4, 3, 3, 2, 1), nn.AdaptiveAvgPool3d(2)
    run = compiled(model := nn.Sequential(*layers), **options)
    with torch.no_grad():
        for x in (torch.randn(2, 2, 8, 9, 12), torch.randn(3, 2, 11, 8, 9))[: 1 + ("dynamic" in options)]:
            assert_same(run(x), model(x), 1e-5)


@pytest.mark.parametrize("options", [{}, DYNAMIC, {"target": "emulate:sm_80"}], ids=str)
def test_a_training_step_has_no_fallback(options):
    def function(ids, table, w):
        x = F.conv2d(F.embedding(ids, table, padding_idx=1).permute(0, 3, 1, 2), w, stride=2, padding=1)
        x = F.interpolate(F.max_pool2d(x, 3, 2, 1), scale_factor=2)
        return F.adaptive_avg_pool2d(F.avg_pool2d(x, 2, 1, 1), 3)

    ids, inputs = torch.randint(9, (2, 12, 14)), (torch.randn(9, 4), torch.randn(5, 4, 3, 3))
    ours, eager = (
        with_gradients(lambda *x, f=f: f(ids, *x), *inputs) for f in (compiled(function, **options), function)
    )
    assert_same(ours, eager, 1e-4)


@pytest.mark.parametrize(
    ("shape", "is_padded", "dynamic"),
    [
        ((1, 32, 17, 19), True, False),
        ((3, 40, 20, 18), False, False),
        pytest.param((2, 32, 23, 16), True, True, marks=pytest.mark.sweep),
    ],
)
def test_winograd_s_method(shape, is_padded, dynamic):
    """On small integers it is exact, since it only adds and halves."""

    def block(x, w):
        return F.conv2d(
            F.conv2d(x, w, padding=1 if is_padded else 0).clamp(-2, 2), w[:, :33].repeat(1, 2, 1, 1)[:, :33], padding=1
        )

    def results(function):
        y = function(x, w)
        return y, torch.autograd.grad(y, (x, w), y.detach().sign())

    x, w = (torch.randint(-1, 2, each).float().requires_grad_() for each in (shape, (33, shape[1], 3, 3)))
    torch._dynamo.mark_static(x, 1), torch._dynamo.mark_static(w)
    assert_same(results(compiled(block, dynamic)), results(block))
    assert "winograd" in str(bl.explain(block, example_inputs=[x.detach(), w.detach()]))


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x, w = torch.randn(1, 32, 17, 17), torch.randn(32, 32, 3, 3)
    x[0, 3, 5, 6] = x[0, 0, 16, 16] = torch.nan
    follows_eager(lambda x, w: F.conv2d(x, w, padding=1), x, w, tolerance=1e-4)


def test_the_gradients_of_a_block_whose_images_are_saved_with_channels_last():
    layers = (
        torch.nn.Conv2d(3, 32, 3),
        torch.nn.GroupNorm(4, 32),
        torch.nn.SiLU(),
        torch.nn.MaxPool2d(2, ceil_mode=True),
    )
    block, x = (
        torch.nn.Sequential(*layers, torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.BatchNorm2d(32)),
        torch.randn(2, 3, 35, 34),
    )
    slopes = torch.randn(2, 32, 17, 16) / 30
    assert_same(
        *(torch.autograd.grad(each(x), [*block.parameters()], slopes) for each in (compiled(block), block)), 1e-4
    )
