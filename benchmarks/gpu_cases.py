"""What is timed on a GPU, and beside what: products, attention and a whole model."""

import copy
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from gpu_method import Card, Side, WrongResult
from method import OURS
from numpy.typing import NDArray
from random_llama import SAMPLE_ROWS, random_batcher, random_sample, repeated_planes
from torch.nn import functional

import bitlathe as bl
from bitlathe.backends.registry import backend_for
from bitlathe.frontends.weight import Weight, peak_range
from bitlathe.llm.timing import decode_rate, prompt_rate, streamed_bytes
from bitlathe.targets.host import find_target
from bitlathe.torch.backend import backend

CUBLAS: Final = "cuBLAS f16"
_GROUP: Final = 128  # Of PyTorch's int4 kernel.
_MODEL_ROUNDS: Final = 3


class Products:
    """`linear` with a weight of one format and shape, beside cuBLAS and, for 4 bits, PyTorch's int4 kernel."""

    def __init__(self, card: Card, format: str, n: int, k: int) -> None:
        sample, self._device = random_sample(k, format), card.device
        self._target = card.target
        self._weights, picked = enlarged(sample, n, card.target, card.copies(sample.format.nbytes(n, k)))
        self._exact, self._rows = (torch.from_numpy(x).to(card.device) for x in (sample.dequantize(), picked))
        self._halves = [self._exact.half()[self._rows] for _ in range(card.copies(2 * n * k))]
        has_int4 = sample.format.element.bits == 4 and card.device != "cpu"
        self._int4 = TorchInt4(k, self._rows, card.copies(n * k // 2)) if has_int4 else None

    def sides(self, m: int) -> dict[str, Side]:
        x = torch.randn(m, self._exact.shape[1], device=self._device).half()
        expected = (x.float() @ self._exact.T)[:, self._rows]
        return {
            OURS: Side([partial(bl.linear, x, each, target=self._target) for each in self._weights], expected, 3e-3),
            CUBLAS: Side([partial(functional.linear, x, each) for each in self._halves], expected, 3e-3),
        } | ({"PyTorch int4": self._int4.side(x.bfloat16())} if self._int4 else {})


def enlarged(sample: Weight, outputs: int, target: str, copies: int) -> tuple[list[Weight], NDArray[np.int64]]:
    """Copies of a large weight that is made of a small one's packed strips, and the row of the sample that each row is.

    Quantising it whole would take minutes. Only `linear` on this target can use it.
    """
    peaks = peak_range(sample)  # A copy has no codes on the host to find it from.
    ours = backend_for(find_target(target)).for_weights([peak_range(sample)])
    packing, device, weights = ours.packing((outputs, sample.shape[1]), sample.format), ours.device, []
    planes, rows = repeated_planes(sample, packing, ours)
    assert device
    with device.current(0):
        for _ in range(copies):
            weights.append(weight := copy.copy(sample))
            weight._packing, weight._planes, weight._peak_range = packing, {}, peaks
            weight._on_devices = {device: tuple(device.upload(plane, 0) for plane in planes)}
        device.wait(0)
    return weights, rows


class TorchInt4:
    """It takes only bf16, and has a zero point beside each scale. Its weight repeats the `rows` of a random sample."""

    def __init__(self, k: int, rows: Any, copies: int) -> None:
        codes = torch.randint(16, (SAMPLE_ROWS, k), dtype=torch.uint8, device=rows.device)
        scales = ((1 + torch.rand(SAMPLE_ROWS, k // _GROUP, device=rows.device)) / (8 * k**0.5)).bfloat16()
        self._exact, self._rows = (codes.float() - 8) * scales.float().repeat_interleave(_GROUP, dim=1), rows
        packed = torch._convert_weight_to_int4pack((codes[:, 0::2] << 4 | codes[:, 1::2])[rows], 8)
        parts = torch.stack([scales, torch.zeros_like(scales)], dim=2)[rows].transpose(0, 1).contiguous()
        self._weights = [(packed.clone(), _GROUP, parts.clone()) for _ in range(copies)]

    def side(self, x: Any) -> Side:
        calls = [partial(torch._weight_int4pack_mm, x, *weight) for weight in self._weights]
        return Side(calls, (x.float() @ self._exact.T)[:, self._rows], 2e-2)


def attention_sides(card: Card, config: Mapping[str, Any], batch: int, queries: int, keys: int) -> dict[str, Side]:
    """A model's heads in bf16: causal for a prompt, or one query for each sequence of the batch."""
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size = config["hidden_size"] // heads

    def normal(count: int, length: int) -> Any:
        return torch.randn(batch, count, length, size, device=card.device, dtype=torch.bfloat16)

    def attend(q: Any, k: Any, v: Any) -> Any:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)

    q, k, v = normal(heads, queries), normal(key_heads, keys), normal(key_heads, keys)
    expected, options = attend(q.float(), k.float(), v.float()), {"target": card.target, "fallback": False}
    operands = [(q, k.clone(), v.clone()) for _ in range(card.copies(k.nbytes + v.nbytes))]
    torch.compiler.reset()
    functions = {OURS: torch.compile(attend, backend=backend, dynamic=False, options=options), "PyTorch": attend}
    return {name: Side([partial(f, *each) for each in operands], expected, 2e-2) for name, f in functions.items()}


def model_rates(
    card: Card, config: Mapping[str, Any], format: str, prompt: int, decoded: int, sequences: int
) -> Iterator[tuple[str, float, float | None]]:
    """Each kind of work, its tokens a second through the engine, and for decoding its bytes of weights a second."""
    with tempfile.TemporaryDirectory() as folder:
        batcher = random_batcher(Path(folder, "model"), config, format, card.target)
    if not np.isfinite(logits := batcher.logits([1, 2], first=1)).all() or not logits.any():
        raise WrongResult("the model's logits are zero or not finite")
    works = {
        f"Decoding {decoded} tokens": (partial(decode_rate, batcher, decoded), 1),
        f"A prompt of {prompt}": (partial(prompt_rate, batcher, prompt), None),
        f"Decoding {sequences} sequences": (partial(decode_rate, batcher, decoded, sequences=sequences), sequences),
    }
    for name, (measure, together) in works.items():
        _warm_up, *rates = (measure() for _ in range(1 + (_MODEL_ROUNDS if card.device != "cpu" else 1)))
        rate = statistics.median(rates)
        yield name, rate, together and rate / together * streamed_bytes(batcher)
