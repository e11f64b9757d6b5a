"""Attention's gradients and dropout, beside eager mode."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.torch_backend import assert_same, compiled, events  # noqa: F401


def with_gradients(function, inputs):
    torch.manual_seed(1)
    y = function(*inputs)
    return y, torch.autograd.grad(y, inputs, torch.randn(y.shape).to(y.dtype)), torch.rand(3)


@pytest.mark.parametrize(
    ("tokens", "positions", "key_heads", "kind", "dtype", "dynamic"),
    [
        (100, 100, 4, "causal", torch.float32, False),
        (50, 131, 2, "masked", torch.float32, False),
        (7, 5, 1, "causal", torch.bfloat16, False),
        (70, 65, 2, "plain", torch.float32, True),
    ],
)
def test_the_gradients_of_attention(tokens, positions, key_heads, kind, dtype, dynamic):
    shapes = [(3, tokens, 4, 24), *[(3, positions, key_heads, 24)] * 2]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    mask = torch.rand(3, 1, tokens, positions) < 0.7
    mask[:, :, 3] = False  # This token sees nothing.
    options = {"causal": {"is_causal": True}, "masked": {"attn_mask": mask, "scale": 0.3}, "plain": {}}[kind]

    def attend(*qkv):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), enable_gqa=True, **options).flatten(2)

    ours, theirs = (with_gradients(each, inputs) for each in (compiled(attend, dynamic), attend))
    assert_same(ours, theirs, 1e-5 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_takes_eager_s_random_numbers(dynamic, events):  # noqa: F811
    def dropped(x):
        return F.dropout(F.dropout(x.permute(0, 3, 1, 2) * 2, 0.25).sin(), 0.5) + F.dropout(x, 0.1).sum()

    inputs = [torch.randn(3, 5, 7, 9, requires_grad=True)]
    assert_same(with_gradients(compiled(dropped, dynamic), inputs), with_gradients(dropped, inputs), 1e-4)
    assert events.count("call") == 2
