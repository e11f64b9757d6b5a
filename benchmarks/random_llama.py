"""A checkpoint of Llama-3-8B's shape, with random weights in bf16."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias
from unittest.mock import patch

import numpy as np

from bitlathe.checkpoints.checkpoint import CONFIG
from bitlathe.checkpoints.shards import INDEX_FILE
from bitlathe.decode.decoder import Decoder
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import bfloat16
from bitlathe.ir.expr import Buffer
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.engine import Engine
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.runtime.memory import allocate

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

LLAMA_3_8B: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
_RUN = 1 << 20  # Elements that are copied from one place in the pool.


def write_llama(folder: Path, config: Mapping[str, Any], is_hollow: bool = False) -> None:
    """One shard for each layer."""
    write_shards(folder, config, _shards(config), is_hollow)


def write_shards(folder: Path, config: Mapping[str, Any], contents: Iterable[Shapes], is_hollow: bool) -> None:
    """A hollow checkpoint's weights are holes in the files, which is enough to compile it."""
    folder.mkdir(parents=True)
    (folder / CONFIG).write_text(json.dumps(config))
    shards = {f"model-{number:05}.safetensors": shapes for number, shapes in enumerate(contents)}
    index = {name: file for file, shapes in shards.items() for name in shapes}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": index}))
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(8 * _RUN, np.float32)).astype(bfloat16())
    for name, shapes in shards.items():
        with (folder / name).open("wb") as file:
            header, size = _header(shapes)
            file.truncate(file.write(header) + size)
            for shape in () if is_hollow else shapes.values():
                file.writelines(run.view(np.uint8).data for run in _values(shape, pool, random))


def hollow_batcher(folder: Path, config: Mapping[str, Any], weights: str, target: str) -> Batcher:
    """A compiled model whose weights are all zeros, which take no time to quantise and no memory of the host's."""

    def zeros(net: Network, decoders: Mapping[Buffer, Decoder], *_: object) -> dict[Buffer, Array]:
        planes = (plane for decoder in decoders.values() for plane in decoder.planes)
        return {each: allocate(each.extents, each.dtype.numpy) for each in (*planes, *net.vectors, *net.derived)}

    write_llama(folder, config, is_hollow=True)
    with patch("bitlathe.llm.runner.load_weights", zeros):
        return Engine(folder, Precision.parse(weights), target).load()


def _shards(config: Mapping[str, Any]) -> Iterator[Shapes]:
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield {"model.embed_tokens.weight": (vocabulary, width)}
    for number in range(config["num_hidden_layers"]):
        yield {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    yield {"model.norm.weight": (width,), "lm_head.weight": (vocabulary, width)}


def _header(shapes: Shapes) -> tuple[bytes, int]:
    """With the bytes that follow it."""
    entries, size = {}, 0
    for name, shape in shapes.items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, size


def _values(shape: tuple[int, ...], pool: Array, random: np.random.Generator) -> Iterator[Array]:
    """Runs start anywhere in the pool, so their groups and pages differ, and a host cannot merge those."""
    if len(shape) == 1:
        yield np.ones(shape, pool.dtype)
        return
    for left in range(math.prod(shape), 0, -_RUN):
        start = random.integers(len(pool) - _RUN)
        yield pool[start : start + min(left, _RUN)]
