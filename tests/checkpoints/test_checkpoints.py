"""Quantised safetensors checkpoints, written and decoded by the packages that define them."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from bitsandbytes import functional as bnb
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import bitlathe as bl
from bitlathe.errors import ModelError
from bitlathe.formats.names import activation_format
from bitlathe.llm.precision import Precision
from tests.support.arrays import normal
from tests.support.gptq import gptq, linear, uniform
from tests.support.models import edit_json, save_llama
from tests.support.reading import assert_same_bits, opened, values
from tests.support.reference_models import reference, reference_logits

LAYER = "model.layers.0.mlp.up_proj"
WEIGHT = f"{LAYER}.weight"

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct from a tensor")


def weight(rows, columns, seed=0):
    return torch.from_numpy(0.15 * normal(rows, columns, seed=seed))


def save_shards(folder, tensors):
    """Neighbours go to different shards, so a weight and its scale do."""
    shards = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file({name: tensors[name].contiguous() for name in shards if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def save_layer(folder, settings, parts, key="quantization_config"):
    (folder / "config.json").write_text(json.dumps({key: settings}))
    save_shards(folder, {f"{LAYER}.{part}": tensor for part, tensor in parts.items()})
    return folder


def check(folder, settings, parts, expected, format):
    stored = opened(save_layer(folder, settings, parts)).tensors.find(WEIGHT, tuple(expected.shape))
    name = re.sub(r"\(scale=f32(, zero=uint\d)?\)$", "", str(stored.format))  # The scales are as wide as the file's.
    assert re.sub("_[0-9a-f]{12}", "", name) == format  # A table's digest.
    assert_same_bits(values(stored) + np.float32(0), expected.numpy() + np.float32(0))  # Some oracles lose a 0's sign.
    return stored


def shuffled(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits, version, tmp_path):
    check(tmp_path, *gptq(weight(64, 96), bits, 32, version), f"uint{bits}_g32")
    check(tmp_path, *gptq(weight(64, 96), bits, 16, version, symmetric=True), f"int{bits}_g16")
    check(tmp_path, *gptq(weight(64, 96), bits, -1, version), f"uint{bits}")


@pytest.mark.parametrize(
    ("sizes", "format"),
    [([32, 32, 32], "uint4_g32"), ([16, 56, 24], "uint4_g8"), ([31, 33, 32], "f32")],
    ids=["even", "uneven", "odd"],
)
def test_gptq_in_act_order(sizes, format, tmp_path):
    assert check(tmp_path, *gptq(weight(64, 96), groups=shuffled(sizes)), format).order
    assert not check(tmp_path, *gptq(weight(64, 96), groups=sorted(shuffled(sizes))), format).order


def test_a_zero_point_of_0_wraps_in_gptq_version_1(tmp_path):
    settings, parts, expected = gptq(weight(64, 96), version=2)
    low, high = (parts["qzeros"].view(torch.uint8) >> shift & 15 for shift in (0, 4))
    assert not low.all()
    parts["qzeros"] = ((low - 1) & 15 | (high - 1) << 4).view(torch.int32)
    check(tmp_path, settings | {"checkpoint_format": "gptq"}, parts, expected, "uint4_g32")


def test_a_last_gptq_group_can_be_short(tmp_path):
    settings, parts, expected = gptq(weight(64, 96), group=64, groups=np.arange(96) // 64)
    del parts["g_idx"]
    check(tmp_path, settings | {"desc_act": False}, parts, expected, "uint4_g64")


def test_a_gptq_layer_can_have_its_own_bits_and_group(tmp_path):
    settings, parts, expected = gptq(weight(64, 96), bits=8, group=16)
    check(tmp_path, settings | {"bits": 4, "group_size": 128}, parts, expected, "uint8_g16")


def test_autogptqs_own_files_are_found_and_its_settings_are_part_of_the_identity(tmp_path):
    settings, parts, expected = gptq(weight(64, 96))
    (tmp_path / "config.json").write_text("{}")
    save_file({f"{LAYER}.{part}": parts[part].contiguous() for part in parts}, tmp_path / "gptq_model-4bit.safetensors")
    del settings["quant_method"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings, indent=2), "utf-8-sig", newline="\r\n")
    before = opened(tmp_path).tensors
    np.testing.assert_array_equal(values(before.find(WEIGHT, (64, 96))), expected)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings | {"format": "gptq_v2"}))
    after = opened(tmp_path).tensors
    assert before.identity != after.identity and (values(after.find(WEIGHT, (64, 96))) != expected.numpy()).all()


def awq(matrix, group=32):
    shape = matrix.shape[1] // group, matrix.shape[0]
    scales, zeros = uniform(shape, 0.1, 0.2).half(), uniform(shape, 6, 11).int()
    parts = dict(
        WQLinear_GEMM.from_linear(linear(matrix), 4, group, scales=scales, zeros=zeros, device="cpu").state_dict()
    )
    expected = dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, group).T
    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, parts, expected


def test_awq(tmp_path):
    check(tmp_path, *awq(weight(40, 96)), "uint4_g32")


def four_bit(matrix, **options):
    packed, state = bnb.quantize_4bit(matrix, **options)
    parts = {"weight": packed} | {f"weight.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": state.quant_type}
    state.shape = torch.Size([1, matrix.numel()])  # With AVX-512 it takes the wrong scale where a block crosses rows.
    with torch.compiler.set_stance("force_eager"):  # For some shapes it would compile itself.
        return settings, parts, bnb.dequantize_4bit(packed, state).reshape(matrix.shape)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "options", "format"),
    [
        ((150, 128), {"quant_type": "nf4"}, "nf4_g64"),
        ((150, 128), {"quant_type": "fp4", "blocksize": 128}, "table16_g128"),
        ((150, 128), {"quant_type": "nf4", "quant_storage": torch.bfloat16}, "nf4_g64"),
        ((301, 80), {"quant_type": "nf4"}, "nf4_g16"),
        ((7, 101), {"quant_type": "nf4"}, "f32"),
    ],
)
def test_bitsandbytes(shape, options, format, nested, tmp_path):
    check(tmp_path, *four_bit(weight(*shape), compress_statistics=nested, **options), format)


def compressed(matrix, format, scale_shape, scale_type=torch.float32, **options):
    """The scales are powers of two if they are bytes, so that the package's own decoder is exact in any type."""
    arguments = QuantizationArgs(**options)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    scales = uniform(scale_shape, 0.5, 1) / (2**arguments.num_bits if arguments.type == "int" else 4)
    state = {"weight": matrix, "weight_scale": scales.to(scale_type)}
    if "mx" in format:
        state["weight_scale"] = 2 ** uniform(scale_shape, -6, -2).floor()
    if not arguments.symmetric:
        half = 2 ** (arguments.num_bits - 1)
        state["weight_zero_point"] = uniform(scale_shape, -half, half).floor().to(torch.int8)
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(state, scheme)
    exact = parts | ({} if "mx" in format else {"weight_scale": parts["weight_scale"].float()})
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    return config.model_dump(mode="json"), parts, compressor.decompress(exact, scheme)["weight"].float()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_compressed_tensors_packed(bits, symmetric, tmp_path):
    options, element = {"num_bits": bits, "symmetric": symmetric}, f"{'' if symmetric else 'u'}int{bits}"
    grouped = compressed(weight(41, 96), "pack-quantized", (41, 3), torch.float16, group_size=32, **options)
    check(tmp_path, *grouped, f"{element}_g32")
    check(tmp_path, *compressed(weight(41, 101), "pack-quantized", (41, 1), strategy="channel", **options), element)


FLOAT = {"type": "float"}
BLOCKS = {"type": "float", "strategy": "block", "block_structure": [16, 32]}
MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}


@pytest.mark.parametrize(
    ("layout", "scales", "options", "format"),
    [
        ("int-quantized", (48, 1), {"strategy": "channel"}, "int8"),
        ("int-quantized", (1,), {"symmetric": False}, "uint8_tensor"),
        ("int-quantized", (48, 3), {"num_bits": 4, "group_size": 32, "symmetric": False}, "uint4_g32"),
        ("float-quantized", (1,), FLOAT, "fp8_e4m3_tensor"),
        ("float-quantized", (48, 1), FLOAT | {"strategy": "channel"}, "fp8_e4m3"),
        ("float-quantized", (3, 3), BLOCKS, "fp8_e4m3_g16x32"),
        ("mxfp8-quantized", (48, 3), MX, "mxfp8"),
        ("mxfp4-pack-quantized", (48, 3), MX | {"num_bits": 4}, "mxfp4"),
    ],
)
def test_compressed_tensors_of_other_kinds(layout, scales, options, format, tmp_path):
    check(tmp_path, *compressed(weight(48, 96), layout, scales, **options), format)


def test_compressed_tensors_nvfp4(tmp_path):
    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    scales, divisor = uniform((48, 6), 100, 448).to(torch.float8_e4m3fn).float(), torch.tensor([4321.0])
    state = {"weight": weight(48, 96), "weight_scale": scales, "weight_global_scale": divisor}
    parts = compressor.compress(state | {"input_global_scale": torch.ones(1)}, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="nvfp4-pack-quantized")
    stored = opened(save_layer(tmp_path, config.model_dump(mode="json"), parts)).tensors.find(WEIGHT, (48, 96))
    assert str(stored.format) == "nvfp4"
    elements = unpack_fp4_from_uint8(parts["weight_packed"], 48, 96).double()
    np.testing.assert_allclose(values(stored), elements * scales.repeat_interleave(16, 1) / divisor, rtol=3 * 2**-24)
    in_bf16 = compressor.decompress(parts, scheme)["weight"].float()
    np.testing.assert_allclose(values(stored), in_bf16, rtol=2**-7)


def test_compressed_tensors_of_old_releases(tmp_path):
    """They put only whole codes in a word, could be in act-order, and kept their settings under another key."""
    settings, parts, _ = compressed(weight(8, 96), "pack-quantized", (8, 3), num_bits=3, group_size=32)
    codes, groups = np.random.default_rng(0).integers(8, size=(8, 100)), shuffled([32, 32, 32])
    words = (codes.reshape(8, 10, 10) << 3 * np.arange(10)).sum(axis=2)
    parts |= {"weight_packed": torch.tensor(words, dtype=torch.int32), "weight_g_idx": torch.tensor(groups)}
    stored = opened(save_layer(tmp_path, settings, parts, "compression_config")).tensors.find(WEIGHT, (8, 96))
    expected = (codes[:, :96] - 4).astype(np.float32) * parts["weight_scale"].numpy()[:, groups]
    assert_same_bits(values(stored), expected)


@pytest.mark.parametrize("target", [LAYER, "re:.*up_proj$"])
def test_a_compressed_tensors_layer_takes_the_scheme_that_names_it_most_closely(target, tmp_path):
    settings, parts, expected = compressed(weight(8, 96), "pack-quantized", (8, 3), num_bits=4, group_size=32)
    other = {"targets": ["Linear", "re:.*down_proj"], "weights": {"num_bits": 8, "strategy": "channel"}}
    groups = {"a": other, "b": settings["config_groups"]["group_0"] | {"targets": [target]}, "c": other}
    check(tmp_path, settings | {"config_groups": groups}, parts, expected, "int4_g32")


@pytest.mark.parametrize(
    ("stored", "target", "canonical"),
    [
        (f"language_model.{LAYER}", "re:.*language_model.*up_proj$", LAYER),
        (f"language_model.{LAYER}", "model.language_model.layers.0.mlp.up_proj", LAYER),
        ("language_model.lm_head", "lm_head", "lm_head"),
        ("model.layers.0.block_sparse_moe.experts.0.w3", "re:.*w[123]$", "model.layers.0.mlp.experts.0.up_proj"),
        ("model.layers.0.block_sparse_moe.experts.0.w3", "re:.*mlp.experts", "model.layers.0.mlp.experts.0.up_proj"),
        ("model.language_model.layers.0.experts.0.up_proj", "Linear", "model.layers.0.mlp.experts.0.up_proj"),
    ],
)
def test_compressed_tensors_targets_are_in_the_writers_names(stored, target, canonical, tmp_path):
    settings, parts, expected = compressed(weight(8, 96), "pack-quantized", (8, 3), num_bits=4, group_size=32)
    other = {"targets": ["re:.*mlp" if target == "Linear" else "Linear"], "weights": {"strategy": "channel"}}
    groups = {"a": other, "b": settings["config_groups"]["group_0"] | {"targets": [target]}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings | {"config_groups": groups}}))
    save_shards(tmp_path, {f"{stored}.{part}": tensor for part, tensor in parts.items()})
    np.testing.assert_array_equal(values(opened(tmp_path).tensors.open(f"{canonical}.weight")), expected)


def block_fp8(matrix, block=(16, 32)):
    scales = uniform([-(-extent // side) for extent, side in zip(matrix.shape, block, strict=True)], 0.002, 0.004)
    spread = torch.kron(scales, torch.ones(block))[: matrix.shape[0], : matrix.shape[1]]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
    return settings, {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def test_block_fp8(tmp_path):
    check(tmp_path, *block_fp8(weight(100, 72)), "fp8_e4m3_g16x32")  # The blocks at the edges are short.
    check(tmp_path, *block_fp8(weight(100, 72), (16, 12)), "f32")
    settings, parts, _ = block_fp8(weight(64, 96))
    expected = Fp8Dequantize(None)._dequantize_one(parts["weight"], parts["weight_scale_inv"], torch.float32)
    check(tmp_path, settings, parts, expected, "fp8_e4m3_g16x32")


@pytest.mark.parametrize("type", [torch.float8_e8m0fnu, torch.uint8])
def test_block_fp8_with_powers_of_two(type, tmp_path):
    settings, parts, _ = block_fp8(weight(32, 64))
    scales = torch.tensor([[0.5, 4], [2**-9, 1]])
    parts["weight_scale_inv"] = scales.to(torch.float8_e8m0fnu).view(type)
    expected = parts["weight"].float() * torch.kron(scales, torch.ones(16, 32))
    check(tmp_path, settings | {"scale_fmt": "ue8m0"}, parts, expected, "fp8_e4m3_g16x32(scale=e8m0)")


def test_fp8_with_a_scale_per_tensor(tmp_path):
    codes = weight(9, 50).to(torch.float8_e5m2)
    parts = {"weight": codes, "weight_scale": torch.tensor(0.3), "input_scale": torch.tensor(2.0)}
    check(
        tmp_path, {"quant_method": "fp8", "activation_scheme": "static"}, parts, codes.float() * 0.3, "fp8_e5m2_tensor"
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """auto-round obeys g_idx only in a layer with no more outputs than inputs."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return save_llama(tmp_path_factory.mktemp("plain"), num_hidden_layers=1, **sizes)


@pytest.mark.parametrize(
    "write",
    [
        lambda matrix: gptq(matrix, groups=shuffled([32] * (matrix.shape[1] // 32))),
        lambda matrix: four_bit(matrix, quant_type="nf4", compress_statistics=True),
    ],
    ids=["gptq in act-order", "nf4"],
)
def test_a_whole_model_matches_transformers_on_the_decoded_weights(write, plain, tmp_path):
    folder, model = shutil.copytree(plain, tmp_path / "model"), reference(plain)
    tensors = load_file(plain / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith("proj.weight"):
            settings, parts, expected = write(tensors.pop(name))
            parameter.copy_(expected)
            parts["bias"] = torch.zeros(len(expected))  # As GPTQ's writers leave them.
            tensors |= {name.removesuffix("weight") + part: tensor.clone() for part, tensor in parts.items()}
    (folder / "model.safetensors").unlink()
    save_shards(folder, tensors)
    edit_json(folder / "config.json", quantization_config=settings)
    tokens = np.random.default_rng(0).integers(256, size=40).tolist()
    logits = bl.LLM(folder, activations="f32").logits(tokens)
    np.testing.assert_allclose(logits, reference_logits(model, tokens), atol=0.02)  # The KV cache is f16.


def packed(matrix):
    return compressed(matrix, "pack-quantized", (len(matrix), 3), num_bits=4, group_size=32)


def as_bytes(matrix):
    return compressed(matrix, "int-quantized", (len(matrix), 1), strategy="channel")


def scheme(target="Linear", **weights):
    return {"config_groups": {"group_0": {"targets": [target], "weights": {"strategy": "channel"} | weights}}}


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (gptq, {"quant_method": "hqq"}, "quantization_config.quant_method to 'hqq'"),
        (gptq, {"checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        (gptq, {"rotation": "hadamard"}, "rotation to 'hadamard'"),
        (gptq, {"bits": 5}, "bits to 5"),
        (gptq, {"group_size": "32"}, "group_size is '32'"),
        (gptq, {"desc_act": True}, f"no tensor {LAYER}.g_idx"),
        (gptq, {"g_idx": torch.arange(96, dtype=torch.int32)}, "g_idx names a group outside 0 to 2"),
        (gptq, {"qzeros": None}, f"no tensor {LAYER}.qzeros"),
        (gptq, {"qweight": torch.zeros(12, 63, dtype=torch.int32)}, r"qweight has shape \(12, 63\)"),
        (gptq, {"qweight": torch.zeros(24, 64, dtype=torch.int32)}, r"has shape \(64, 192\).*implies \(64, 96\)"),
        (awq, {"version": "gemv"}, "version to 'gemv'"),
        (awq, {"scales": torch.ones(3, 64, dtype=torch.int16)}, "scales is stored as I16"),
        (four_bit, {"load_in_8bit": True}, "load_in_8bit to True"),
        (four_bit, {"weight.absmax": torch.ones(5)}, r"absmax has shape \(5,\)"),
        (four_bit, {"weight.quant_map": torch.full([16], torch.nan)}, f"cannot load {WEIGHT} .* a table"),
        (four_bit, {"weight": torch.zeros(9, dtype=torch.uint8)}, "9 bytes do not hold 64 x 96 codes"),
        (packed, {"format": "marlin-24"}, "format to 'marlin-24'"),
        (packed, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (packed, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (packed, scheme("re:("), "regular expressions"),
        (packed, scheme("Conv2d"), f"{LAYER} is quantised, but no"),
        (packed, scheme(num_bits=4), r"scales have shape \(64, 3\)"),
        (packed, scheme(strategy="attn_head"), "group_0.weights.strategy to 'attn_head'"),
        (packed, {"weight_shape": torch.tensor([64, 2**40])}, "weight_packed has shape"),
        (as_bytes, scheme(num_bits=4), "integers of more than 4 bits"),
        (block_fp8, {"weight_block_size": [128, 128]}, r"scales have shape \(4, 3\)"),
        (block_fp8, {"weight_block_size": [128]}, r"weight_block_size is \[128\]"),
        (block_fp8, {"weight_scale_inv": None}, "stored as F8_E4M3"),
    ],
)
def test_what_cannot_be_loaded_faithfully_is_refused_by_name(write, changes, message, tmp_path):
    settings, parts, _ = write(weight(64, 96))
    for key, value in changes.items():
        (parts if value is None or torch.is_tensor(value) else settings)[key] = value
    save_layer(tmp_path, settings, {part: tensor for part, tensor in parts.items() if tensor is not None})
    with pytest.raises(ModelError, match=message):
        values(opened(tmp_path).tensors.find(WEIGHT, (64, 96)))


@pytest.mark.parametrize("name", [f"{LAYER}.bias", "model.layers.0.self_attn.q_norm.weight"])
def test_a_tensor_that_the_config_leaves_out_is_refused(name, tiny_copy):
    tensors = load_file(tiny_copy / "model.safetensors")
    harmless = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6), "score.weight": torch.ones(1, 72)}
    save_file(tensors | harmless, tiny_copy / "model.safetensors")
    opened(tiny_copy).tensors.check_unused(tensors)
    save_file(tensors | {name: torch.ones(101)}, tiny_copy / "model.safetensors")
    with pytest.raises(ModelError, match=f"has the tensor {name}"):
        bl.LLM(tiny_copy)


def test_a_header_that_claims_too_much_is_refused(tiny_copy):
    path = tiny_copy / "model.safetensors"
    whole = path.read_bytes()
    for damaged in ((2**62).to_bytes(8, "little") + whole[8:], whole.replace(b"[258,72]", b"[958,72]")):
        path.write_bytes(damaged)
        with pytest.raises(ModelError, match="cut off or damaged"):
            opened(tiny_copy).tensors.main_format()


@pytest.mark.parametrize(
    ("preset", "extra", "expected"),
    [
        ("W4A16", {}, "int8_g32"),
        ("W8A8", {}, "int8"),
        ("FP8_DYNAMIC", {}, "fp8_e4m3"),
        ("FP8_BLOCK", {}, "fp8_e4m3_g128"),
        ("FP8", {}, "sets quantization_config.config_groups.g.input_activations"),
        ("NVFP4", {}, "sets quantization_config.config_groups.g.input_activations"),
        ("W8A8", {"kv_cache_scheme": {"num_bits": 8}}, "sets quantization_config.kv_cache_scheme"),
    ],
)
def test_a_checkpoints_activations_are_followed_or_refused_unless_the_user_chooses(preset, extra, expected, tmp_path):
    settings, parts, _ = compressed(weight(8, 96), "int-quantized", (8, 1), strategy="channel")
    (group,) = settings["config_groups"].values()
    inputs = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")["input_activations"]
    settings |= {"config_groups": {"g": group | {"input_activations": inputs}}, **extra}
    stored = opened(save_layer(tmp_path, settings, parts)).tensors.find(WEIGHT, (8, 96))
    assert (
        str(
            Precision.parse(activations="f16").of_activations(
                WEIGHT, stored.format, stored, activation_format("int8_g32")
            )
        )
        == "f16"
    )
    if expected.startswith("sets"):
        with pytest.raises(bl.BitlatheError, match=expected):
            Precision().of_activations(WEIGHT, stored.format, stored, activation_format("int8_g32"))
    else:
        assert Precision().of_activations(
            WEIGHT, stored.format, stored, activation_format("int8_g32")
        ) == activation_format(expected)
