"""Experts in each layout that transformers reads or writes, seen as a matrix for each expert and projection."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import bitlathe as bl
from bitlathe.checkpoints.open_file import OpenFile
from bitlathe.errors import ModelError
from tests.support.families import save_model, tiny_model
from tests.support.models import edit_json
from tests.support.reading import opened, values
from tests.support.reference_models import reference_logits

TOKENS = list(range(40))
LAYER = "model.layers.1.mlp.experts"


def check_experts(folder, experts, is_gpt_oss=False):
    """Compare a layer's tensors with those of transformers' module, and return their formats."""
    tensors, formats = opened(folder).tensors, set()
    for e, (both, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        matrices = (both.T[::2], both.T[1::2], down.T) if is_gpt_oss else (*both.chunk(2), down)
        for part, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            stored = tensors.find(f"{LAYER}.{e}.{part}_proj.weight", tuple(matrix.shape))
            np.testing.assert_array_equal(values(stored), matrix)
            formats.add(str(stored.format))
    return formats


def experts_of(model):
    return next(module for name, module in model.model.layers[1].named_modules() if name.endswith("experts"))


def edit_tensors(folder, change):
    save_file({k: v.contiguous() for k, v in change(load_file(folder / "model.safetensors")).items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe", "gemma4_text experts", "gpt_oss"])
def test_each_layout_gives_the_same_matrices(name, is_original, tmp_path):
    model = tiny_model(name, intermediate_size=32, moe_intermediate_size=32)  # So that gate and up make a square.
    save_model(tmp_path, model, save_original_format=is_original)
    assert check_experts(tmp_path, experts_of(model), name == "gpt_oss") == {"f32"}
    assert "model.layers.1.mlp.gate.weight" in opened(tmp_path).tensors


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss"])
def test_reading_one_expert_reads_no_other(name, tmp_path, monkeypatch):
    tensors, sizes, read = opened(save_model(tmp_path, tiny_model(name))).tensors, [], OpenFile.read
    monkeypatch.setattr(
        OpenFile, "read", lambda file, start, stop: sizes.append(stop - start) or read(file, start, stop)
    )
    tensors.find(f"{LAYER}.3.up_proj.weight", (64, 64)).read(0, 64)
    assert 0 < sum(sizes) <= 2 * 64 * 64 * 4


@pytest.mark.sweep
def test_gpt_oss_runs_its_mxfp4_as_stored(tmp_path):
    model, packed = tiny_model("gpt_oss"), {}
    for key, parameter in model.named_parameters():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape = 6, parameter.shape[2], 2
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 124, shape).byte()
            parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    save_model(tmp_path, model)
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if f"{k}_blocks" not in packed} | packed)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    assert check_experts(tmp_path, experts_of(model), is_gpt_oss=True) == {"mxfp4"}
    logits = bl.LLM(tmp_path, activations="f32", cache="f32").logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(model, TOKENS), atol=1e-4, rtol=0)


def in_fp8(weight, block):
    """Codes and block scales for any stack of matrices, which is changed to the values that they stand for."""
    scales = torch.rand(*weight.shape[:-2], *(-(-extent // block) for extent in weight.shape[-2:])) / 100 + 0.005
    spread = scales.repeat_interleave(block, -1).repeat_interleave(block, -2)[
        ..., : weight.shape[-2], : weight.shape[-1]
    ]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * spread)
    return codes, scales


@pytest.mark.parametrize(("block", "formats"), [(32, 1), (48, 2), (128, 1)])
def test_fused_fp8_keeps_its_blocks_unless_one_spans_gate_and_up(block, formats, tmp_path):
    experts, packed = experts_of(model := tiny_model("qwen3_moe")), {}
    for part in ("gate_up_proj", "down_proj"):
        packed[f"{LAYER}.{part}"], packed[f"{LAYER}.{part}_scale_inv"] = in_fp8(getattr(experts, part), block)
    edit_tensors(save_model(tmp_path, model, save_original_format=False), lambda tensors: tensors | packed)
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [block, block]}
    )
    assert len(check_experts(tmp_path, experts)) == formats


@pytest.mark.sweep
def test_deepseek_runs_its_fp8_blocks(tmp_path):
    def quantised(tensors):
        for key in [key for key in tensors if "_proj" in key and key.endswith(".weight")]:
            codes[key], codes[f"{key}_scale_inv"] = in_fp8(tensors[key], 32)
        return tensors

    codes, model = {}, tiny_model("deepseek_v3")
    edit_tensors(save_model(tmp_path, model), quantised)
    expected = reference_logits(type(model).from_pretrained(tmp_path).requires_grad_(False), TOKENS)
    edit_tensors(tmp_path, lambda tensors: tensors | codes)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    logits = bl.LLM(tmp_path, {"kv_b_proj": "f32"}, activations="f32", cache="f32").logits(TOKENS)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


FUSED = "model.layers.1.block_sparse_moe.input_linear.weight"
TRANSPOSED = f"{LAYER}.gate_up_proj"
SINGLE = "model.layers.1.block_sparse_moe.experts.4."


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", lambda t: {k: v for k, v in t.items() if SINGLE not in k}, "lacks 1 of the 6 experts .* expert 4"),
        ("mixtral", lambda t: {k: v for k, v in t.items() if SINGLE + "w3" not in k}, f"no tensor {LAYER}.4.up_proj"),
        ("mixtral", lambda t: t | {f"{LAYER}.4.up_proj.weight": torch.ones(64, 64)}, "up_proj.weight twice"),
        ("granitemoe", lambda t: {k: v[:4] if "put_linear" in k else v for k, v in t.items()}, "lacks 2 of the 6"),
        ("granitemoe", lambda t: t | {FUSED: t[FUSED][:, 2:]}, rf"stored in {FUSED}\) has shape \(63, 64\)"),
        ("granitemoe", lambda t: t | {FUSED: t[FUSED][:, 1:]}, r"shape \(127, 64\) cannot be cut"),
        ("granitemoe", lambda t: t | {FUSED: t[FUSED][0, 0, 0].clone()}, "first axis cannot be the experts"),
        ("granitemoe", lambda t: t | {FUSED: t[FUSED][:, 0, 0]}, "cannot be cut into gate and up"),
        ("granitemoe", lambda t: t | {FUSED: t[FUSED].unflatten(2, (2, 32))}, r"has shape \(64, 2, 32\)"),
        ("granitemoe", lambda t: t | {FUSED: t[FUSED].repeat(2, 1, 1)}, "which the model .* does not use"),
        ("gpt_oss", lambda t: t | {TRANSPOSED: t[TRANSPOSED].to(torch.float8_e4m3fn)}, "quantised experts that are"),
    ],
)
def test_missing_or_misshapen_experts_get_one_clear_message(name, change, message, tmp_path):
    edit_tensors(save_model(tmp_path, tiny_model(name)), change)
    with pytest.raises(ModelError, match=message):
        bl.LLM(tmp_path)
