"""Five real models from transformers under `torch.compile` with fallback off, checked against eager PyTorch."""

import argparse
import time
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters

MODELS = {
    "google-bert/bert-base-uncased": "AutoModel",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}
_TEXT = "A lathe turns a block of wood against a fixed blade, so that"
_TOKENS = 32
_LARGEST_ERROR = 1e-4


def check(name: str) -> str:
    model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32).eval()
    inputs: Any = {"pixel_values": torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))}
    if "Image" not in MODELS[name]:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        inputs = tokenizer(_TEXT, return_tensors="pt")
    compiled = torch.compile(model.forward, backend="bitlathe", fullgraph=True, options={"fallback": False})
    expected = model(**inputs)[0]
    error = float((compiled(**inputs)[0] - expected).abs().max() / expected.abs().max())
    if not error <= _LARGEST_ERROR:
        raise SystemExit(f"{name} is wrong: its largest error is {error:.1e} of its largest output")
    report = f"{name}: the largest error is {error:.1e} of the largest output"
    return f"{report}; {_check_generating(model, compiled, inputs)}" if model.can_generate() else report


def _check_generating(model: Any, compiled: Any, inputs: Any) -> str:
    def generate() -> tuple[list[int], float]:
        start = time.perf_counter()
        tokens = model.generate(**inputs, do_sample=False, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS)
        return tokens[0].tolist(), _TOKENS / (time.perf_counter() - start)

    (expected, eager_rate), graphs = generate(), counters["stats"]["unique_graphs"]
    model.forward = compiled
    (first, _), (second, rate) = generate(), generate()
    if not first == second == expected:
        raise SystemExit(f"generate gave {first} and then {second}, where eager gives {expected}")
    graphs = counters["stats"]["unique_graphs"] - graphs
    return f"{_TOKENS} tokens equal eager's, from {graphs} graphs, at {rate:.0f} a second against {eager_rate:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS], metavar="MODEL", help=", ".join(MODELS))
    with torch.no_grad():
        for name in parser.parse_args().names:
            print(check(name), flush=True)


if __name__ == "__main__":
    main()
