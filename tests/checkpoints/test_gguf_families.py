"""Each family's tiny model as a GGUF file, against transformers."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import transformers
from gguf import GGMLQuantizationType as Type

import bitlathe as bl
from bitlathe.checkpoints.gguf.architectures import translate
from bitlathe.checkpoints.gguf.file import read_file
from bitlathe.errors import ModelError
from bitlathe.formats.names import weight_format
from bitlathe.llm.models import build_network, read_architecture
from bitlathe.llm.precision import Precision
from bitlathe.targets.host import find_target
from tests.support.families import SIZES, YARN, disturbed, tiny_model
from tests.support.gguf_models import Conversion
from tests.support.reading import assert_same_bits, opened, values
from tests.support.reference_models import reference_logits
from tests.support.sampling import sweep_over

TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()  # Past every window, and over several pages.
# A file has no key for these settings, so they have the values that llama.cpp assumes.
GEMMA = {"query_pre_attn_scalar": 16}
DEEPSEEK_ROPE = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
# With 2 value heads for each of 2 key heads, the converter's reordering would be its own inverse.
DELTA_NET = {"linear_num_value_heads": 6, "linear_value_head_dim": 32}
CASES = {
    "granitemoe": {},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "deepseek_v3": {"rope_parameters": DEEPSEEK_ROPE},
    "deepseek_v3 lite": {"rope_parameters": DEEPSEEK_ROPE, "rope_interleave": True},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gemma4_text": {},
    "gemma4_text experts": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "granite": {},
    "granitemoehybrid": {},
    "granitemoehybrid rope": {},
    "granitemoeshared": {},
    "lfm2": {},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "ministral3": {},
    "mixtral": {},
    "olmo2": {},
    "phi3": {},
    "phi3 long": {},
    "qwen3 yarn": {},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
    "qwen3_next": {"norm_topk_prob": True, "mlp_only_layers": []},
    "smollm3": {},
}
ALWAYS = ("qwen3_5_moe_text",)  # It has the most to undo.


def converted(name):
    return Conversion(tiny_model(name, **CASES[name]))


def assert_matches(path, model):
    np.testing.assert_allclose(bl.LLM(path).logits(TOKENS), reference_logits(model, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in ALWAYS else pytest.mark.sweep) for n in CASES])
def test_a_familys_file_matches_transformers(name, tmp_path):
    model = tiny_model(name, **CASES[name])
    assert_matches(Conversion(model).write(tmp_path / "m.gguf"), model)


@pytest.mark.sweep
def test_a_mistral_file_keeps_its_window(tmp_path):
    config = transformers.MistralConfig(**SIZES, sliding_window=37)
    model = disturbed(transformers.AutoModelForCausalLM.from_config(config))
    assert_matches(Conversion(model).write(tmp_path / "m.gguf"), model)


def in_blocks(type):
    def quantise(name, tensor):
        is_matrix = tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and name.endswith("weight")
        return (gguf.quantize(tensor, type), type) if is_matrix else (tensor, Type.F32)

    return quantise


def assert_same_tensors(path, other):
    ours, theirs = opened(path).tensors, opened(other).tensors
    assert ours.openers.keys() == theirs.openers.keys()
    for name in theirs.openers:
        assert_same_bits(values(ours.open(name)) + np.float32(0), values(theirs.open(name)) + np.float32(0))


@pytest.mark.parametrize(
    ("name", "type"), [("granitemoe", Type.Q4_0), ("gpt_oss", Type.MXFP4), ("qwen3_5_text", Type.Q5_0)]
)
def test_blocks_are_moved_and_never_rounded_again(name, type, tmp_path):
    conversion, quantise = converted(name), in_blocks(type)
    path = conversion.write(tmp_path / "blocks.gguf", quantise)
    floats = conversion.write(tmp_path / "f32.gguf", lambda *each: (gguf.dequantize(*quantise(*each)), Type.F32))
    assert_same_tensors(path, floats)
    tensors = opened(path).tensors
    assert {tensors.open(each).format for each in tensors.openers if each.endswith("_proj.weight")} == {
        weight_format(type.name)
    }


@pytest.mark.parametrize(("head_size", "is_reordered"), [(16, True), (32, False)])
def test_columns_go_back_to_their_order_whether_or_not_a_block_spans_two_heads(head_size, is_reordered, tmp_path):
    model, name = tiny_model("qwen3_5_text", **DELTA_NET | {"linear_value_head_dim": head_size}), "linear_attn.out_proj"
    weight = model.model.layers[0].get_submodule(name).weight
    weight.copy_((weight * 256).round().clip(-127, 127) / 256)
    weight[:, ::16] = 127 / 256  # So that every block has the same scale, and Q8_0 is exact.

    def quantise(own, tensor):
        return (gguf.quantize(tensor, Type.Q8_0), Type.Q8_0) if "ssm_out" in own else (tensor, Type.F32)

    path = Conversion(model).write(tmp_path / "m.gguf", quantise)
    stored = opened(path).tensors.open(f"model.layers.0.{name}.weight")
    assert stored.format == weight_format("q8_0") and bool(stored.order) == is_reordered
    np.testing.assert_array_equal(values(stored), weight)


def test_a_delta_nets_projections_may_be_fused_as_in_their_source(tmp_path):
    model = tiny_model("qwen3_next", **CASES["qwen3_next"])
    conversion = Conversion(model)
    apart = conversion.write(tmp_path / "apart.gguf")
    del conversion.tensors["blk.0.attn_qkv.weight"], conversion.tensors["blk.0.attn_gate.weight"]
    conversion.tensors["blk.0.ssm_in.weight"] = model.model.layers[0].linear_attn.in_proj_qkvz.weight.numpy()
    gate = "blk.0.ffn_gate_inp_shexp.weight"  # llama.cpp's quantiser writes it as a vector.
    conversion.tensors[gate] = conversion.tensors[gate].ravel()
    assert_same_tensors(conversion.write(tmp_path / "fused.gguf"), apart)


@pytest.mark.parametrize(
    ("name", "fused", "parts", "axis"),
    [
        ("granite", "attn_qkv.weight", ("attn_q.weight", "attn_k.weight", "attn_v.weight"), 0),
        ("granite", "attn_qkv.bias", ("attn_q.bias", "attn_k.bias", "attn_v.bias"), 0),
        ("qwen3_5_text", "attn_qkv.weight", ("attn_q.weight", "attn_k.weight", "attn_v.weight"), 0),
        ("qwen3_5_text", "attn_qkv_gate.weight", ("attn_qkv.weight", "attn_gate.weight"), 0),
        ("qwen3_5_text", "ssm_beta_alpha.weight", ("ssm_beta.weight", "ssm_alpha.weight"), 0),
        ("qwen3_moe", "ffn_gate_up_exps.weight", ("ffn_gate_exps.weight", "ffn_up_exps.weight"), 1),
    ],
)
def test_fused_tensors_are_cut_into_their_parts(name, fused, parts, axis, tmp_path):
    conversion = converted(name)
    apart, tensors = conversion.write(tmp_path / "apart.gguf", in_blocks(Type.Q5_1)), conversion.tensors
    layer = next(f"blk.{layer}" for layer in range(2) if f"blk.{layer}.{parts[-1]}" in tensors)
    tensors[f"{layer}.{fused}"] = np.concatenate([tensors.pop(f"{layer}.{part}") for part in parts], axis)
    assert_same_tensors(conversion.write(tmp_path / "fused.gguf", in_blocks(Type.Q5_1)), apart)


def test_deepseeks_older_files_hold_its_expansion_whole(tmp_path):
    model = tiny_model("deepseek_v3", **CASES["deepseek_v3"])
    conversion = Conversion(model)
    newer, keys, tensors = conversion.write(tmp_path / "newer.gguf"), conversion.keys, conversion.tensors
    keys |= {f"{kind}_length": keys.pop(f"{kind}_length_mla") for kind in ("key", "value")} | {"head_count_kv": 4}
    for index, layer in enumerate(model.model.layers):
        del tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"]
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.numpy()
    assert_same_tensors(older := conversion.write(tmp_path / "older.gguf"), newer)
    assert opened(older).config.values == opened(newer).config.values


def test_layers_that_only_draft_tokens_are_left_out(tmp_path):
    conversion = converted("qwen3_moe")
    plain = conversion.write(tmp_path / "plain.gguf")
    conversion.keys |= {"block_count": 3, "nextn_predict_layers": 1}
    conversion.tensors |= dict.fromkeys(("blk.2.nextn.enorm.weight", "blk.2.attn_norm.weight"), np.ones(64, "f4"))
    assert_same_tensors(path := conversion.write(tmp_path / "m.gguf"), plain)
    assert opened(path).config.values == opened(plain).config.values


def test_the_settings_of_a_vision_tower_are_ignored(tmp_path):
    conversion = converted("gemma3_text")
    plain = conversion.write(tmp_path / "plain.gguf")
    conversion.keys |= {"mm.tokens_per_image": 256, "vision.block_count": 27}
    assert opened(conversion.write(tmp_path / "m.gguf")).config.values == opened(plain).config.values


UP = "blk.1.ffn_up_exps.weight"


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("mixtral", {}, {UP: lambda x: x[:5]}, rf"{UP} in .* \(5, 64, 64\), but llama.expert_count says .* 6 experts"),
        ("mixtral", {}, {UP: None}, rf"has no tensor {UP}\[0\]"),
        ("mixtral", {}, {UP: lambda x: x[:, :32]}, rf"{UP}\[0\] has shape \(32, 64\), but the metadata .* \(64, 64\)"),
        ("mixtral", {}, {"blk.0.attn_q.weight": lambda x: x[:60]}, r"blk.0.attn_q.weight .* \(60, 64\), does not fit"),
        ("mixtral", {"expert_used_count": 7}, {}, "llama.expert_used_count is 7"),
        ("mixtral", {"expert_weights_scale": 2.0}, {}, "llama.expert_weights_scale to 2.0"),
        ("qwen3_moe", {"expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID}, {}, "expert_gating_func to 2"),
        ("qwen3 yarn", {"rope_scaling_yarn_ext_factor": 0.5}, {}, "yarn_ext_factor to 0.5"),
        ("qwen3 yarn", {"rope_scaling_attn_factors": 2.0}, {}, "attn_factor to 2.0"),
        ("qwen3_5_text", {"ssm_time_step_rank": 5}, {}, "qwen35.ssm.time_step_rank is 5"),
        ("qwen3_5_text", {}, {"blk.0.ssm_out.weight": lambda x: x[:, :96]}, "blk.0.ssm_out.weight .* does not fit"),
        ("deepseek_v3", {}, {"blk.1.exp_probs_b.bias": None}, "deepseek2.expert_gating_func to 1"),
        ("deepseek_v3", {}, {"blk.0.attn_v_b.weight": lambda x: x[:3]}, "blk.0.attn_v_b.weight must have the shapes"),
        ("deepseek_v3", {}, {"blk.0.attn_v_b.weight": None}, "has no tensor blk.0.attn_v_b.weight"),
        ("phi3 long", {}, {"rope_factors_short.weight": None}, "rope_factors_short.weight in .* is missing"),
        ("olmo2", {"sliding_window": 8}, {}, "olmo2.attention.sliding_window to 8"),
        ("gemma2", {"sliding_window_pattern": [True] * 3}, {}, "gemma2.attention.sliding_window_pattern is"),
    ],
)
def test_a_file_that_does_not_fit_gets_one_clear_message(name, keys, tensors, message, tmp_path):
    conversion = converted(name)
    conversion.keys |= keys
    for own, change in tensors.items():
        if change:
            conversion.tensors[own] = np.ascontiguousarray(change(conversion.tensors[own]))
        else:
            del conversion.tensors[own]
    with pytest.raises(ModelError, match=message) as refusal:
        bl.LLM(conversion.write(tmp_path / "m.gguf"))
    assert "m.gguf" in str(refusal.value)


ODD_VALUES = [0, 1, 3, 2**31 - 1, -2, 0.5, float("nan"), True, "x", [0], [1, 0], [2, 5], [True, False], [0.5, 2.0]]


@sweep_over("name", CASES)
def test_any_value_of_a_key_and_any_shape_give_a_model_or_a_clear_refusal(name, tmp_path):
    file, rng, refusals = read_file(converted(name).write(tmp_path / "m.gguf")), random.Random(0), 0
    keys = [key for key in file.metadata.values if not key.startswith("general.")]
    for attempt in range(40):
        metadata, tensors = dict(file.metadata.values), dict(file.tensors)
        if attempt % 2:
            metadata[rng.choice(keys)] = rng.choice([None, *ODD_VALUES])
        else:
            shape = tensors[own := rng.choice([*tensors])].shape
            shapes = [(math.prod(shape),), (1, *shape), (*shape, 1), shape[::-1], (shape[0] // 2 or 1, *shape[1:])]
            tensors[own] = replace(tensors[own], shape=rng.choice(shapes))
        try:
            translation = translate(replace(file, metadata=replace(file.metadata, values=metadata), tensors=tensors))
            architecture = read_architecture(SimpleNamespace(config=translation.config()))
            build_network(architecture, translation.tensors(), Precision(), find_target(None))
        except ModelError as error:
            assert "m.gguf" in str(error)
            refusals += 1
    assert refusals > 10
