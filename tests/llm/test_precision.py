"""The formats that a model gets by default on a GPU."""

import ml_dtypes
import numpy as np
import pytest

import bitlathe as bl
from bitlathe.graph.paged_attention import PagedAttention
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from tests.support.gpus import GPU_TARGETS
from tests.support.small_models import LAYER, TENSORS, write_folder

BF16 = ml_dtypes.bfloat16


def stored_as(dtype, folder, factors=()):
    tensors = TENSORS | {f"{LAYER}.{name}.weight": TENSORS[f"{LAYER}.{name}.weight"] * by for name, by in factors}
    return write_folder(folder, {name: values.astype(dtype) for name, values in tensors.items()})


@pytest.mark.parametrize(
    ("dtype", "options", "activations", "cache", "rounds_attention"),
    [
        (BF16, {}, {"bf16"}, "bf16", True),
        (BF16, {"weights": "int4_g32"}, {"bf16"}, "bf16", True),
        (np.float32, {"weights": "nf4"}, {"bf16"}, "bf16", True),
        (np.float16, {}, {"f16", "tf32"}, "bf16", True),
        (np.float32, {}, {"f32"}, "f32", False),
        (np.float32, {"cache": "bf16"}, {"f32"}, "bf16", False),
        (BF16, {"cache": "f16"}, {"bf16"}, "f16", False),
        (BF16, {"activations": "f32"}, {"f32"}, "f16", False),
        (np.float16, {"activations": "f16"}, {"f16"}, "f16", True),
    ],
)
def test_the_defaults(tmp_path, dtype, options, activations, cache, rounds_attention):
    precision = Precision.parse(**options)
    net, _ = Engine(stored_as(dtype, tmp_path), precision, GPU_TARGETS[0]).network(precision)
    assert {str(op.output.format) for op in net.graph.computes if op.output.format} == activations
    (attention,) = (op for op in net.graph.operations if isinstance(op, PagedAttention))
    assert (str(attention.keys.format), attention.may_round) == (cache, rounds_attention)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "weights"), [(np.float16, None), (BF16, "int8_g32")])
def test_no_default_overflows_f16(tmp_path, dtype, weights):
    """The inputs of the MLP's three matrices lie beyond 65,504."""
    factors = [("post_attention_layernorm", 2.0**15.9), ("mlp.gate_proj", 2.0**-6), ("mlp.down_proj", 2.0**-6)]
    folder, tokens = stored_as(dtype, tmp_path, factors), [5, 77, 200]
    expected = bl.LLM(folder, weights, activations="f32").logits(tokens)
    logits = bl.LLM(folder, weights, target=GPU_TARGETS[0]).logits(tokens)
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)
    assert not np.isfinite(bl.LLM(folder, weights, activations="f16").logits(tokens)).all()
