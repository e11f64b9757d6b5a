"""Five jobs at a usual size and at ten times that, each in a new process with an empty cache. For Linux."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
from method import print_table
from random_llama import LLAMA_3_8B
from scale import SMALL_MODELS, WEIGHTS, in_child

import bitlathe as bl

_NARROW: Final = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 49152}
Job = Callable[[], object]


def _prompts(count: int, tokens: int) -> list[list[int]]:
    prompts: list[list[int]] = np.random.default_rng(0).integers(1 << 15, size=(count, tokens)).tolist()
    return prompts


def _generating(count: int, tokens: int) -> Job:
    (llm := bl.LLM(SMALL_MODELS[0], WEIGHTS, method="nearest", draft="none")).generate([1, 2], max_tokens=2)
    return partial(llm.generate, _prompts(count, tokens), max_tokens=32, ignore_eos=True)


def context(size: int, folder: Path) -> Job:
    return _generating(1, size)


def sequences(size: int, folder: Path) -> Job:
    return _generating(size, 16)


def experts(size: int, folder: Path) -> Job:
    return lambda: bl.LLM(folder / "model", WEIGHTS).generate(_prompts(1, 512), max_tokens=32, ignore_eos=True)


def nodes(size: int, folder: Path) -> Job:
    import torch

    def layers(x: Any, ids: Any, *weights: Any) -> Any:
        for weight in weights:  # Each makes about ten nodes.
            x = x + (torch.nn.functional.layer_norm(x, (64,)) @ weight).relu().softmax(-1).gather(1, ids) * 0.5
        return x

    inputs = torch.randn(32, 64), torch.randint(64, (32, 64)), *torch.randn(size // 10, 64, 64)
    torch.compile(torch.sin, backend="bitlathe")(inputs[0])  # For its imports.
    return partial(torch.compile(layers, backend="bitlathe", options={"fallback": False}), *inputs)


def calibration(size: int, folder: Path) -> Job:
    words = np.random.default_rng(0).choice(["one", "two", "red", "day", "the", "sun", "of", "was", "far"], size)
    (text := folder / "text.txt").write_text("\n".join(map(" ".join, words.reshape(-1, 10))))
    return partial(bl.quantize_model, folder / "model", folder / "saved", weights=WEIGHTS, calibrate=text)


def _model_for(job: Callable[..., Job], size: int) -> dict[str, Any] | None:
    if job is experts:
        routing = {"num_experts": size, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
        return _NARROW | routing | {"model_type": "qwen3_moe", "num_hidden_layers": 4}
    return LLAMA_3_8B | _NARROW | {"intermediate_size": 512, "num_hidden_layers": 2} if job is calibration else None


def _timed(job: Callable[[int, Path], Job], size: int, folder: Path) -> float:
    run, start = job(size, folder), time.perf_counter()
    run()
    return time.perf_counter() - start


_USUAL: Final = {context: 800, sequences: 16, experts: 32, nodes: 300, calibration: 30_000}


def main() -> None:
    from experts import write_random

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[job.__name__ for job in _USUAL])
    wanted, rows = parser.parse_args().only, []
    for job, usual in _USUAL.items():
        for size in (usual, 10 * usual) if job.__name__ in (wanted or [job.__name__]) else ():
            with tempfile.TemporaryDirectory() as name:
                if shape := _model_for(job, size):
                    write_random(Path(name, "model"), shape)
                cost = in_child(Path(name, "cache"), partial(_timed, job, size, Path(name)))
            rows.append([job.__name__, f"{size:,}", f"{cost.result:.1f}", f"{cost.peak_bytes / 1e6:,.0f}"])
    print_table(["Job", "Size", "Seconds", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()
