"""The smallest checkpoints of each kind, written with no PyTorch. Their weights are noise."""

import json
import struct

import gguf
import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.support.arrays import normal
from tests.support.models import CHAT_TEMPLATE
from tests.support.paths import DATA

SAVED = DATA / "saved_v1"
WIDTH = 32
LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TOKENS = [*LETTERS, "ab", "abc", "<|start|>", "<|end|>"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": len(TOKENS) - 1,
}
LAYER = "model.layers.0"
UP = f"{LAYER}.mlp.up_proj"
_MATRICES = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
_NORMS = ["model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"]
TENSORS = {
    "model.embed_tokens.weight": normal(len(TOKENS), WIDTH),
    **{f"{LAYER}.{name}.weight": normal(WIDTH, WIDTH, seed=seed) / 4 for seed, name in enumerate(_MATRICES)},
    **{f"{name}.weight": np.ones(WIDTH, np.float32) for name in _NORMS},
}


def _description():
    vocabulary = {token: number for number, token in enumerate(TOKENS[:-2])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("ab", "c")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(TOKENS[-2:])
    added = {str(TOKENS.index(text)): {"content": text, "special": True} for text in TOKENS[-2:]}
    return {
        "config.json": CONFIG,
        "generation_config.json": {"eos_token_id": [len(TOKENS) - 1]},
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"chat_template": CHAT_TEMPLATE, "added_tokens_decoder": added},
        "special_tokens_map.json": {"eos_token": {"content": "<|end|>"}, "additional_special_tokens": ["<|start|>"]},
        "vocab.json": vocabulary,
    }


DESCRIPTION = _description()


def write_folder(folder, tensors=TENSORS, description=DESCRIPTION):
    folder.mkdir(exist_ok=True)
    for name, content in description.items():
        (folder / name).write_text(json.dumps(content))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _ones(dtype, *shape):
    return np.ones(shape, dtype)


def _compressed(format, **weights):
    inputs = {"dynamic": True, "num_bits": 8, "strategy": "group", "group_size": 16, "type": "int"}
    group = {"targets": ["Linear", "re:.*up_proj$"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


_STATE = {"shape": [32, 32], "blocksize": 64, "nested_blocksize": 256, "nested_offset": 0.5}
_FP8 = ml_dtypes.float8_e4m3fn
# Each method's settings, and the tensors that stand for the weight of `UP`.
QUANTISED = [
    (
        {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True, "checkpoint_format": "gptq"},
        {
            "qweight": _ones("i4", 4, 32),
            "qzeros": _ones("i4", 2, 4),
            "scales": _ones("f2", 2, 32),
            "g_idx": np.arange(32, dtype="i4") % 2,
        },
    ),
    (
        {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"},
        {"qweight": _ones("i4", 32, 4), "qzeros": _ones("i4", 2, 4), "scales": _ones("f2", 2, 32)},
    ),
    (
        {"quant_method": "bitsandbytes", "load_in_8bit": False, "bnb_4bit_quant_type": "nf4"},
        {
            "weight": _ones("u1", 512, 1),
            "weight.absmax": _ones("u1", 16),
            "weight.quant_map": np.linspace(-1, 1, 16, dtype="f4"),
            "weight.nested_absmax": _ones("f4", 1),
            "weight.nested_quant_map": _ones("f4", 256),
            "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(_STATE).encode(), "u1"),
        },
    ),
    (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]},
        {"weight": _ones(_FP8, 32, 32), "weight_scale_inv": _ones("f4", 2, 2)},
    ),
    (
        _compressed("pack-quantized", num_bits=4, symmetric=False, strategy="group", group_size=16, actorder="group"),
        {
            "weight_packed": _ones("i4", 32, 4),
            "weight_shape": np.array([32, 32]),
            "weight_scale": _ones("f2", 32, 2),
            "weight_zero_point": _ones("i4", 4, 2),
            "weight_g_idx": np.arange(32, dtype="i4") % 2,
        },
    ),
    (
        _compressed("int-quantized", num_bits=8, type="int", symmetric=True, strategy="channel"),
        {"weight": _ones("i1", 32, 32), "weight_scale": _ones("f4", 32, 1)},
    ),
    (
        _compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16),
        {
            "weight_packed": _ones("u1", 32, 16),
            "weight_scale": _ones(_FP8, 32, 2),
            "weight_global_scale": _ones("f4", 1),
        },
    ),
]

_GGUF_KEYS = {
    "general.architecture": "llama",
    "general.alignment": 32,
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": 2,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": 500.0,
    "llama.rope.scaling.factor": 2.0,
    "tokenizer.chat_template": CHAT_TEMPLATE,
    "tokenizer.ggml.tokens": ["<unk>", "<|start|>", "<|end|>", "<0x0A>", "\u2581", "a", "b", "c", "ab", "abc"],
    "tokenizer.ggml.token_type": [2, 3, 3, 6, *[1] * 6],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.ggml.add_bos_token": True,
}
GGUF_KEYS = [
    _GGUF_KEYS | {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    for own in ({"model": "gpt2", "pre": "llama3", "merges": ["a b", "ab c"]}, {"model": "llama", "scores": [0.5] * 10})
]
_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
# Each one's shape, fastest axis first, and its type. All lie at the start of the data.
GGUF_TENSORS = {
    _NAMES.get_name(name, [".weight"]): [[*values.shape[::-1]], 2 * (values.ndim - 1), 0]
    for name, values in (TENSORS | {"model.embed_tokens.weight": normal(10, WIDTH)}).items()
} | {"rope_freqs.weight": [[8], 0, 0]}
GGUF_DATA = np.ones(2048, np.float32).tobytes()


def gguf_header(keys, tensors=GGUF_TENSORS):
    """Unlike the gguf package, it writes whatever it is given. What GGUF has no type for is written as its text."""

    def typed(value):
        match value:
            case bool():
                return 7, struct.pack("?", value)
            case int():
                return 11, struct.pack("<Q", value % 2**64)
            case float():
                return 12, struct.pack("<d", value)
            case list():
                kind = typed(value[0])[0] if value else 8
                return 9, struct.pack("<IQ", kind, len(value)) + b"".join(typed(each)[1] for each in value)
        text = str(value).encode(errors="surrogatepass")
        return 8, struct.pack("<Q", len(text)) + text

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, value in keys.items():
        header += typed(key)[1] + struct.pack("<I", typed(value)[0]) + typed(value)[1]
    for name, (shape, type, offset) in tensors.items():
        header += typed(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)
    return header + bytes(-len(header) % 32)
