"""GGUF files written by the gguf package, against its decoders, transformers, tokenizers and SentencePiece."""

import io
import json
import os
import struct
import time

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from gguf import GGMLQuantizationType as Type

import bitlathe as bl
from bitlathe.checkpoints.gguf.blocks import BLOCK_TYPES, OTHER_TYPES
from bitlathe.errors import ModelError
from bitlathe.formats.names import weight_format
from bitlathe.llm.models import read_architecture
from bitlathe.llm.tokenizer import Tokenizer
from tests.support.arrays import normal
from tests.support.gguf_files import EMBEDDING, KEYS, TEXTS, write
from tests.support.models import CHAT_TEMPLATE, save_llama
from tests.support.reading import assert_same_bits, opened, values
from tests.support.reference_models import reference, reference_logits

TYPES = [type.name for type in BLOCK_TYPES.values()]
BYTES = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|start|>", "<|end|>", "ab"],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 1],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}


def random_blocks(type, rows, columns, largest=1e30, spare=3):
    """Random bytes, but for the blocks whose scales are too large or are not numbers."""
    size, nbytes = gguf.GGML_QUANT_SIZES[type]
    blocks = np.random.default_rng(type.value).integers(
        256, size=(spare * rows * columns // size, nbytes), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        kept = blocks[(np.abs(gguf.dequantize(blocks, type)) < largest).all(axis=1)]
    return kept[: rows * columns // size].reshape(rows, -1)


@pytest.mark.parametrize("name", TYPES)
def test_a_block_type_decodes_as_the_gguf_package_does(name, tmp_path):
    data = random_blocks(Type[name], 7, 1024)
    path = write(tmp_path / "m.gguf", tensors={"output.weight": (data, Type[name])})
    stored = opened(path).tensors.find("lm_head.weight", (7, 1024))
    assert stored.format == weight_format(name)
    zero = np.float32(0 if name == "MXFP4" else -0.0)  # Adding 0 turns e2m1's -0 into the package's 0.
    assert_same_bits(values(stored) + zero, gguf.dequantize(data, Type[name]))


def test_block_types_have_the_names_that_the_package_gives_them():
    assert {number: type.name for number, type in BLOCK_TYPES.items()} | OTHER_TYPES == {t.value: t.name for t in Type}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A tied Llama 3 with biases, in a mixture of types and in parts, and transformers' model of the same weights."""
    folder = tmp_path_factory.mktemp("gguf")
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    sizes = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    source = save_llama(
        tmp_path_factory.mktemp("source"),
        **sizes | {"num_hidden_layers": 1, "rms_norm_eps": 1e-3, "tie_word_embeddings": True, "attention_bias": True},
        rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **scaling},
    )
    model, names = reference(source), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    divisors = 500 ** -(np.arange(8) / 8) / model.model.rotary_emb.inv_freq.numpy()
    tensors = {"rope_freqs.weight": (divisors.astype(np.float32), Type.F32)}
    types = {"embed_tokens": Type.Q8_0, "q_proj": Type.Q4_0, "k_proj": Type.Q5_1, "down_proj": Type.Q4_K}
    for name, parameter in model.named_parameters():
        module = name.split(".")[-2]
        type = types.get(module, Type.Q4_0) if parameter.ndim == 2 else Type.F32
        data = random_blocks(type, 64, 256, 1, 50) if type == Type.Q4_K else gguf.quantize(parameter.numpy(), type)
        parameter.copy_(torch.from_numpy(gguf.dequantize(data, type)))
        if module in ("q_proj", "k_proj"):  # Row j of each half of a head goes to rows 2j and 2j + 1.
            data = data[[head + j + half for head in range(0, len(data), 16) for j in range(8) for half in (0, 8)]]
        tensors[names.get_name(name, (".weight", ".bias"))] = data, type
    write(folder / "m.gguf", KEYS | BYTES, tensors, split_max_tensors=6, small_first_shard=True)
    return folder, model, source


@pytest.mark.sweep
def test_a_split_model_matches_transformers(converted):
    folder, model, _ = converted
    tokens = np.random.default_rng(0).integers(259, size=100).tolist()
    llm = bl.LLM(folder / "m-00003-of-00004.gguf", activations="f32")
    np.testing.assert_allclose(llm.logits(tokens), reference_logits(model, tokens), atol=0.02)  # The KV cache is f16.


def test_every_tensor_has_its_hugging_face_name_and_order(converted):
    folder, model, _ = converted
    tensors = opened(folder).tensors
    for name, parameter in model.named_parameters():
        assert_same_bits(values(tensors.find(name, tuple(parameter.shape))), parameter.numpy())
    assert "lm_head.weight" not in tensors and tensors.main_format() == weight_format("q4_0")


def test_rope_scaling_matches_transformers(converted, tmp_path):
    folder, model, source = converted
    for checkpoint in (folder, source):
        frequencies = read_architecture(opened(checkpoint)).geometry.frequencies
        np.testing.assert_allclose(frequencies, model.model.rotary_emb.inv_freq, rtol=3e-7)
    linear = write(tmp_path / "m.gguf", KEYS | {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0})
    config = transformers.LlamaConfig(
        head_dim=16, rope_parameters={"rope_type": "linear", "rope_theta": 500, "factor": 4.0}
    )
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    np.testing.assert_allclose(read_architecture(opened(linear)).geometry.frequencies, expected, rtol=3e-7)


def test_a_file_is_known_by_its_magic_and_gives_its_template_and_stops(tmp_path):
    stops = {"tokenizer.ggml.eot_token_id": 5, "tokenizer.ggml.eom_token_id": 9, "tokenizer.ggml.eos_token_id": 256}
    checkpoint = opened(write(tmp_path / "sha256-0123", KEYS | BYTES | stops))
    assert checkpoint.settings("generation_config.json").values == {"eos_token_id": [5, 9, 256, 257]}
    tokenizer = Tokenizer(checkpoint)
    ids = tokenizer.encode_chat([{"role": "user", "content": "ab<|end|>"}])
    assert (ids.count(256), ids.count(257), ids.count(258)) == (3, 0, 1)
    assert tokenizer.decode(ids) == "user\nab<|end|>\nassistant\n"


@pytest.mark.parametrize(
    ("texts", "keys", "stops"),
    [
        (["<|im_end|>", "<end_of_turn>", "</s>", "<|im_start|>", "<EOT>"], {}, [0, 1, 2, 4]),
        (["<\uff5cend\u2581of\u2581sentence\uff5c>", "<|fim_middle|>"], {}, [0]),
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "x"], {}, [0, 1, 2]),
        (["<|fim_pad|>", "x"], {"fim_pad_token_id": 1}, [1]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, [1, 2]),
        (["</s>", "<|tool_response>"], {}, [1]),
        (["x", "y", "z"], {"model": "llama"}, [2]),
    ],
)
def test_a_file_stops_where_llama_cpp_does_whatever_a_tokens_type(texts, keys, stops, tmp_path):
    keys = {"model": "gpt2", "tokens": texts, "token_type": [1] * len(texts)} | keys
    path = write(tmp_path / "m.gguf", KEYS | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert opened(path).settings("generation_config.json").values == {"eos_token_id": stops}


@pytest.mark.parametrize(("original", "times"), [({}, 4), ({"llama.rope.scaling.original_context_length": 1}, 1)])
def test_linear_scaling_lengthens_a_files_context(original, times, tmp_path):
    path = write(tmp_path / "m.gguf", KEYS | {"llama.rope.scaling.factor": 4.0} | original)
    assert read_architecture(opened(path)).geometry.context == times * KEYS["llama.context_length"]


def test_byte_level_bpe_matches_the_tokenizer_that_it_came_from(smollm, tmp_path):
    text = opened(smollm).text("tokenizer.json")
    original, model = tokenizers.Tokenizer.from_str(text), json.loads(text)["model"]
    added = original.get_added_tokens_decoder()
    keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(model["vocab"], key=model["vocab"].get),
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in range(len(model["vocab"]))],
        "tokenizer.ggml.merges": model["merges"],
    }
    ours = Tokenizer(opened(write(tmp_path / "m.gguf", KEYS | keys)))
    for text in TEXTS:
        ids = ours.encode(f"<|im_start|>{text}")
        assert ids == original.encode(f"<|im_start|>{text}").ids and ours.decode(ids) == text


def test_whole_words_and_a_bos_follow_the_pre_tokenizer(tmp_path):
    keys = KEYS | BYTES | {"tokenizer.ggml.bos_token_id": 256}
    keys |= {"tokenizer.ggml.tokens": [*keys["tokenizer.ggml.tokens"], "xyz"], "tokenizer.ggml.token_type": [1] * 260}
    for pre, expected in (("llama-bpe", [256, 259]), ("qwen2", [87, 88, 89])):
        assert Tokenizer(opened(write(tmp_path / pre, keys | {"tokenizer.ggml.pre": pre}))).encode("xyz") == expected


@pytest.mark.parametrize("prefix", [True, False])
def test_sentence_piece_matches_its_library(prefix, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*json.__doc__.splitlines(), *TEXTS[:2]]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [original.id_to_piece(token) for token in range(600)],
        "tokenizer.ggml.scores": [original.get_score(token) for token in range(600)],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 341,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.add_space_prefix": None if prefix else False,
    }
    ours = Tokenizer(opened(write(tmp_path / "m.gguf", KEYS | keys)))
    for text in (*TEXTS, json.__doc__, json.dumps.__doc__):
        assert ours.encode(text) == [1, *original.encode(text)] and ours.decode(ours.encode(text)) == text


def test_a_file_that_names_no_pre_tokenizer_is_split_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="no tokenizer.ggml.pre"):
        ids = Tokenizer(opened(write(tmp_path / "m.gguf", KEYS | BYTES | {"tokenizer.ggml.pre": None}))).encode("ab")
    assert ids == [258]


def as_keys(backend, **keys):
    """A BPE tokenizer in GGUF's terms."""
    model, added = json.loads(backend.to_str())["model"], backend.get_added_tokens_decoder()
    tokens = sorted(backend.get_vocab(), key=backend.token_to_id)
    types = [3 if token in added else 6 if text.startswith("<0x") else 1 for token, text in enumerate(tokens)]
    keys |= {"tokens": tokens, "token_type": types, "merges": [*map(" ".join, model["merges"])]}
    return KEYS | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Qwen2Tokenizer", {"model": "gpt2", "pre": "qwen2"}),
        ("Qwen3_5Tokenizer", {"model": "gpt2", "pre": "qwen35"}),
        ("GemmaTokenizer", {"model": "gemma4", "add_bos_token": False}),
    ],
)
def test_a_familys_tokenizer_matches_its_class_in_transformers(name, keys, tmp_path):
    texts = [*TEXTS, "\u0928\u092e\u0938\u094d\u0924\u0947 x\u0301y", json.dumps.__doc__]
    kind = getattr(transformers, name)
    steps = kind().backend_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet() if keys["model"] == "gpt2" else []
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    steps.train_from_iterator(texts[:2] + texts[3:], trainer)
    model = json.loads(steps.to_str())["model"]
    pieces = [*model["vocab"], *([] if alphabet else (f"<0x{byte:02X}>" for byte in range(256)))]
    theirs = kind(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[*map(tuple, model["merges"])])
    ours = Tokenizer(opened(write(tmp_path / "m.gguf", as_keys(theirs.backend_tokenizer, **keys))))
    for text in texts:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ours.encode(text)) == text


def test_gemma_4_starts_with_bos_even_if_an_early_file_says_not(tmp_path):
    keys = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.bos_token_id": 5}
    assert Tokenizer(opened(write(tmp_path / "m.gguf", KEYS | BYTES | keys))).encode("ab") == [5, 258]


def load(path):
    """All that comes before compiling."""
    checkpoint = opened(path)
    read_architecture(checkpoint)
    checkpoint.tensors.main_format()
    Tokenizer(checkpoint).encode("Hi")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"llama.expert_count": 8}, "llama.expert_used_count is missing"),
        ({"llama.attention.max_alibi_bias": 8.0}, "llama.attention.max_alibi_bias to 8"),
        ({"llama.rope.scaling.type": "dynamic"}, "llama.rope.scaling.type to 'dynamic'"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version to 1"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count to 8"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.attention.head_count_kv": 3}, "llama.attention.head_count_kv is 3"),
        ({"llama.attention.head_count_kv": [2, 4]}, r"llama.attention.head_count_kv is \[2, 4\]"),
        ({"general.type": "adapter"}, "general.type to 'adapter'"),
        ({"general.alignment": 0}, "general.alignment is 0"),
        ({"tokenizer.ggml.pre": "kimi-k2"}, "tokenizer.ggml.pre to 'kimi-k2'"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model to 't5'"),
        ({"tokenizer.ggml.token_type": [1]}, r"tokenizer.ggml.token_type is \[1\]"),
        ({"tokenizer.ggml.merges": ["no such"]}, "the tokenizer in .* damaged"),
        ({"tokenizer.ggml.tokens": None}, "the tokenizer in .* is missing"),
        ({"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 259}, "bos_token_id is 259"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ModelError, match=message) as refusal:
        load(write(tmp_path / "m.gguf", KEYS | BYTES | changes))
    assert "m.gguf" in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, "general.architecture to 'mamba'"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"tensors": {"output.weight": (np.zeros((1, 292), np.uint8), Type.Q8_K)}}, "output.weight .* Q8_K"),
        ({"tensors": EMBEDDING | {"blk.0.attn_q_norm.weight": (normal(16), Type.F32)}}, "blk.0.attn_q_norm.weight"),
        ({"tensors": EMBEDDING | {"rope_freqs.weight": (normal(3), Type.F32)}}, "rope_freqs.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(options, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(write(tmp_path / "m.gguf", KEYS | BYTES, **options))


def test_a_tensor_is_missed_by_its_gguf_name(tmp_path):
    with pytest.raises(ModelError, match=r"m\.gguf has no tensor blk\.0\.attn_norm\.weight"):
        bl.LLM(write(tmp_path / "m.gguf"))


def test_missing_and_mixed_up_parts_are_refused(tmp_path):
    write(tmp_path / "m.gguf", tensors=EMBEDDING | {"output_norm.weight": (normal(64), Type.F32)}, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    second.rename(tmp_path / "other.gguf")
    for model, message in (
        (first, "m-00002-of-00002.gguf is missing"),
        (tmp_path / "other.gguf", "one of 2 parts"),
        (tmp_path, "several GGUF models"),
    ):
        with pytest.raises(ModelError, match=message):
            opened(model)
    os.link(first, second)
    with pytest.raises(ModelError, match="is not part 2 of 2"):
        opened(first)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write(tmp_path / "m.gguf", tensors={"output_norm.weight": (normal(8), Type.F32)})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ModelError, match=r"m\.gguf is cut off"):
            opened(path)


def test_a_header_that_lies_anywhere_is_refused_quickly_or_does_no_harm(tmp_path):
    """Every count, length, type, extent and offset in turn becomes huge."""
    keys = KEYS | BYTES | {"tokenizer.ggml.tokens": ["a", "b", "ab"], "tokenizer.ggml.token_type": [1, 1, 1]}
    keys["tokenizer.ggml.eos_token_id"] = 2
    path = write(tmp_path / "m.gguf", keys, {"token_embd.weight": (normal(1, 8), Type.F32)})
    load(path)
    whole, refusals, start = path.read_bytes(), set(), time.process_time()
    for at in range(len(whole) - 32):
        path.write_bytes(whole[:at] + struct.pack("<I", 0x7FFFFFFF) + whole[at + 4 :])
        try:
            load(path)
        except ModelError as error:
            refusals.add(str(error))
    for cause in (
        "2147483647 tensors",
        "2147483647 keys",
        "2147483647 entries",
        "block type 2147483647",
        "past the end",
    ):
        assert any(cause in refusal for refusal in refusals), cause
    assert time.process_time() - start < 20


def test_a_file_on_the_hub_is_found_in_its_cache(tmp_path, hub):
    cache = tmp_path / "hub/models--owner--name"
    for folder in ("refs", "snapshots/0123/q4"):
        (cache / folder).mkdir(parents=True)
    (cache / "refs/main").write_text("0123")
    path = write(cache / "snapshots/0123/q4/m.gguf")
    assert opened("owner/name/q4/m.gguf").path == opened("owner/name:q4").path == path and not hub.requests
