"""Activations by layer and at fixed scales, and KV caches of fewer than 8 bits, against transformers."""

import shutil

import numpy as np
import pytest
import scipy.linalg
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

import bitlathe as bl
from tests.support.commands import command
from tests.support.gpus import GPU_TARGETS
from tests.support.models import edit_json, save_llama
from tests.support.reference_models import TOKENS, reference


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    return save_llama(tmp_path_factory.mktemp("narrow"), num_hidden_layers=1, **sizes)


def symmetric(x, bits):
    step = x.abs().amax(-1, keepdim=True) / ((1 << bits - 1) - 1)
    return (x / step).round() * step


def assert_rows_agree(ours, theirs):
    """A value at a tie may round the other way, and then changes the rows that depend on it."""
    assert np.median(np.abs(ours - theirs.numpy()).max(axis=1)) < 1e-4 * np.abs(ours).max()


def test_each_layer_takes_the_activations_of_its_pattern(folder):
    model = reference(folder)
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, x: symmetric(x[0], 4))
    ours = bl.LLM(folder, activations={"down_proj": "int4"}).logits(TOKENS)
    assert_rows_agree(ours, model(torch.tensor([TOKENS])).logits[0])
    assert command("run", folder, "a", "--max-tokens", 1, "--activations", "f32,down_proj=int4").exit_code == 0
    with pytest.raises(bl.BitlatheError, match="'dwon_proj' matches no matrix"):
        bl.LLM(folder, activations={"dwon_proj": "int4"})
    with pytest.raises(bl.BitlatheError, match="would let one sequence change another"):
        bl.LLM(folder, activations="int8_tensor")


@pytest.mark.parametrize("type", ["int", "float"])
def test_a_checkpoints_fixed_input_scales_are_followed_and_saved(folder, tmp_path, type):
    copy, model, tensors = (
        shutil.copytree(folder, tmp_path / "static"),
        reference(folder),
        load_file(folder / "model.safetensors"),
    )
    dtype, largest = (torch.int8, 127) if type == "int" else (torch.float8_e4m3fn, 448)

    def codes(x, scale):
        ratios = (x / scale).clamp(-largest, largest)
        return (ratios.round() if type == "int" else ratios).to(dtype)

    for number, name in enumerate(("model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj")):
        layer, of_inputs = model.get_submodule(name), torch.tensor([(2.0 + number) / largest])
        scale = layer.weight.abs().max() / largest
        tensors |= {
            f"{name}.weight": codes(layer.weight, scale),
            f"{name}.weight_scale": scale,
            f"{name}.input_scale": of_inputs,
        }
        layer.weight.copy_(tensors[f"{name}.weight"].float() * scale)
        layer.register_forward_pre_hook(lambda _, x, scale=of_inputs: codes(x[0], scale).float() * scale)
    save_file(tensors, copy / "model.safetensors")
    scheme = {"num_bits": 8, "type": type, "strategy": "tensor", "dynamic": False, "symmetric": True}
    group = {"targets": ["Linear"], "weights": scheme, "input_activations": scheme}
    settings = {"quant_method": "compressed-tensors", "format": f"{type}-quantized", "config_groups": {"g": group}}
    edit_json(copy / "config.json", quantization_config=settings)
    assert_rows_agree(ours := bl.LLM(copy, cache="f32").logits(TOKENS), model(torch.tensor([TOKENS])).logits[0])
    bl.quantize_model(copy, tmp_path / "saved")
    np.testing.assert_array_equal(bl.LLM(tmp_path / "saved", cache="f32").logits(TOKENS), ours)


@pytest.mark.parametrize(
    ("bits", "block", "target"),
    [(4, 32, None), (5, 1, None), (6, 1, None), pytest.param(6, 32, GPU_TARGETS[0], marks=pytest.mark.sweep)],
)
def test_a_cache_of_few_bits_holds_rounded_rows(folder, bits, block, target):
    signs = np.array([(-1) ** (i & i >> 1).bit_count() for i in range(block)])
    matrix = torch.tensor(
        np.kron(np.eye(32 // block), signs[:, None] * scipy.linalg.hadamard(block) / block**0.5)
    ).float()

    class Rounding(DynamicCache):
        def update(self, keys, values, *others, **named):
            return super().update(*(symmetric(x @ matrix, bits) @ matrix.T for x in (keys, values)), *others, **named)

    tokens = TOKENS[: 40 if target else None]
    llm = bl.LLM(folder, activations="f32", cache=f"int{bits}{'_h32' * (block > 1)}", target=target)
    assert_rows_agree(llm.logits(tokens), reference(folder)(torch.tensor([tokens]), cache=Rounding()).logits[0])
    (layer,) = llm._engine.load().runner.net.caches.pagings[0].layers
    assert layer.keys.length == layer.values.length == 32 * bits // 8
