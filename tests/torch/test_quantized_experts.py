"""`quantize` on the experts of transformers' models, against the same model with the rounded weights as floats."""

import copy
import pickle

import pytest
import torch
import transformers

import bitlathe as bl
from bitlathe.torch import quantize

SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 50,
}
MODELS = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 40},
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 32, "head_dim": 32},  # Transposed, and with biases.
}


def block(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_experts_per_tok=2, **SIZES, **MODELS[kind])
    layer = transformers.AutoModel.from_config(config, experts_implementation="eager").layers[0].mlp
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    with torch.no_grad():  # So that one scale for all would show.
        layer.experts.down_proj.mul_(torch.tensor([1, 1e-4, 1, 4, 1])[:, None, None])
    return layer


def output(layer, x):
    return y[0] if isinstance(y := layer(x), tuple) else y


@pytest.mark.parametrize(
    ("kind", "format"), [("qwen3_moe", "nvfp4"), pytest.param("gpt_oss", "int4_g32", marks=pytest.mark.sweep)]
)
def test_experts_match_their_rounded_floats_in_eager_mode_compiled_and_backwards(kind, format):
    floats = block(kind)
    layer = quantize(copy.deepcopy(floats), format)
    for name in ("gate_up_proj", "down_proj"):
        own, is_transposed = getattr(floats.experts, name), floats.experts.is_transposed
        each = torch.stack([bl.quantize(w.T if is_transposed else w, format).dequantize() for w in own.detach()])
        own.data = each.mT if is_transposed else each
        assert torch.equal(getattr(layer.experts, name).clone(), own)

    x = torch.randn(2, 9, 64, requires_grad=True)
    expected, y = output(floats, x), output(layer, x)
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(each.square().sum(), x)[0] for each in (y, expected))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-4)
    with torch.no_grad():
        compiled = torch.compile(layer, backend="bitlathe", fullgraph=True, options={"fallback": kind == "gpt_oss"})
        torch.testing.assert_close(output(compiled, x), expected, atol=1e-4, rtol=1e-4)


def test_experts_are_saved_loaded_and_pickled():
    layer, other, x = quantize(block("qwen3_moe"), "nvfp4"), block("qwen3_moe"), torch.randn(1, 3, 64)
    floats = copy.deepcopy(other.state_dict())
    torch.nn.init.zeros_(other.experts.down_proj)
    quantize(other, "nvfp4")
    assert not output(other, x).any()
    for entries in (layer.state_dict(), floats):
        other.experts.down_proj = torch.zeros(5, 64, 40)
        other.load_state_dict(entries)
        assert torch.equal(output(other, x), output(layer, x))
    assert torch.equal(output(pickle.loads(pickle.dumps(layer)), x), output(layer, x))
