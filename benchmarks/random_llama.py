"""A checkpoint of Llama-3-8B's shape, with random weights in bf16."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from bitlathe.checkpoints.checkpoint import CONFIG
from bitlathe.checkpoints.shards import INDEX_FILE
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import Packing
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import bfloat16
from bitlathe.formats.format import Format
from bitlathe.frontends.weight import Weight, packed_planes, quantize
from bitlathe.graph.backend import Backend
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
SAMPLE_ROWS = 256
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


def random_batcher(
    folder: Path, config: Mapping[str, Any], weights: str, target: str, is_hollow: bool = False
) -> Batcher:
    """A loaded model whose matrices repeat a few random rows, which take no time to quantise.

    A hollow one's are zeros, which take no memory of the host's either.
    """

    def packed(net: Network, decoders: Mapping[Buffer, Decoder], *_: object) -> dict[Buffer, Array]:
        arrays: dict[Buffer, Array] = {vector: np.ones(vector.extents, np.float32) for vector in net.vectors}
        arrays |= {each: np.array(derive(), each.dtype.numpy) for each, derive in net.derived.items()}
        for decoder in decoders.values():
            planes = (allocate(plane.extents, plane.dtype.numpy) for plane in decoder.planes)
            arrays |= zip(
                decoder.planes, planes if is_hollow else planes_for(decoder.packing, net.backend), strict=True
            )
        return arrays

    @cache
    def planes_for(packing: Packing, backend: Backend) -> list[Array]:
        return repeated_planes(random_sample(packing.shape[1], packing.format), packing, backend)[0]

    write_llama(folder, config, is_hollow=True)
    with patch("bitlathe.llm.runner.load_weights", packed):
        return Engine(folder, Precision.parse(weights), target).load()


def random_sample(columns: int, format: str | Format) -> Weight:
    values = np.random.default_rng(0).standard_normal((SAMPLE_ROWS, columns), np.float32)
    return quantize(values / np.float32(columns**0.5), format, method="nearest")


def repeated_planes(sample: Weight, packing: Packing, backend: Backend) -> tuple[list[Array], NDArray[np.int64]]:
    """The planes of a weight that is made of a sample's packed strips, and the row of the sample that each row is."""
    small, outputs = backend.packing(sample.shape, sample.format), packing.shape[0]
    height = math.lcm(*(plane.covers[0] for plane in small.planes if plane.shape[0] > 1))
    assert outputs % height == 0, f"the rows of {sample.format} go in groups of {height}"
    # In no order, so that a kernel which reads the wrong strip gives a wrong result.
    picks = np.random.default_rng(0).permutation(outputs // height) % (SAMPLE_ROWS // height)
    planes = [
        source if len(source) == 1 else source.reshape(SAMPLE_ROWS // height, -1)[picks].reshape(plane.shape)
        for source, plane in zip(packed_planes(sample, small), packing.planes, strict=True)
    ]
    return planes, (picks[:, None] * height + np.arange(height)).reshape(-1)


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
