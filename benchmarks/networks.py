"""BERT and ResNet-50 under `torch.compile`, beside eager PyTorch, Inductor and ONNX Runtime, at batch 1.

Unfrozen, which is the default of both compilers, is beside unfrozen, and frozen is beside frozen.
Run by itself with a network, a back end and a mode, it times their first call and prints that as JSON.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from method import in_turn, rate_of

NETWORKS = {"BERT": "google-bert/bert-base-uncased", "ResNet-50": "microsoft/resnet-50"}
_TOKENS = 128
_TEXT = "The lathe turns a block of wood against a fixed blade, and a table leg slowly comes out of it. "
_INT8 = {"weights": "int8", "activations": "int8"}
_MODES = ("unfrozen", "frozen")
_LEAST_COSINE = {"f32": 0.99999, "int8": 0.99}


def compare_networks(names: Sequence[str], threads: int, rounds: int) -> dict[str, dict[str, float]]:
    import torch

    torch.set_num_threads(threads)
    results = {}
    for name in names:
        network, x = _load(name)
        torch._dynamo.reset()  # The networks share their code, and so its limit of recompiles.
        sides = {"eager": network, "ONNX Runtime": _onnx_runtime(network, x, threads)}
        for mode in _MODES:
            sides |= {f"{side}, {mode}": _compiled(network, side.lower(), mode) for side in ("Bitlathe", "Inductor")}
        sides |= {"int8": _compiled(network, "bitlathe", "frozen", _INT8)} if name == "BERT" else {}
        with torch.no_grad():
            expected = network(x).flatten().double()
            cosines = {side: float(torch.cosine_similarity(f(x).flatten(), expected, 0)) for side, f in sides.items()}
            for side, cosine in cosines.items():
                if not cosine >= _LEAST_COSINE["int8" if side == "int8" else "f32"]:
                    raise SystemExit(f"{side} is wrong for {name}: its cosine similarity to eager is {cosine:.6f}")
            rates = in_turn({side: rate_of(partial(run, x), 1e9) for side, run in sides.items()}, rounds)
        for mode, peer in zip(_MODES, ("eager", "ONNX Runtime"), strict=True):
            compilers = {side: rates[f"{side}, {mode}"] for side in ("Bitlathe", "Inductor")}
            results[f"{name} in f32, {mode}, calls a second"] = compilers | {peer: rates[peer]}
        if "int8" in rates:
            int8 = {"Bitlathe": rates["int8"], "frozen Inductor in f32": rates["Inductor, frozen"]}
            results[f"{name} in int8, calls a second"] = int8
            results[f"{name} in int8, cosine similarity"] = {"Bitlathe": cosines["int8"]}
    return results


def compare_compiling(names: Sequence[str], threads: int) -> dict[str, dict[str, float]]:
    """Once each, in a new process with empty caches."""
    results = {}
    for name, mode in product(names, _MODES):
        ours, theirs = (_in_new_process(name, backend, mode, threads) for backend in ("bitlathe", "inductor"))
        label = f"{name}, {mode}"
        results[f"{label}, seconds to the first result"] = {"Bitlathe": ours["total"], "Inductor": theirs["total"]}
        results[f"{label}, of which PyTorch's tracing"] = {"Bitlathe": ours["total"] - ours["own"]}
        results[f"{label}, of which Bitlathe's own"] = {"Bitlathe": ours["own"]}
    return results


def _load(name: str) -> tuple[Any, Any]:
    """A module from one tensor to one tensor, and an input."""
    import torch
    import transformers
    from first_output import Network

    if name == "BERT":
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NETWORKS[name])
        x = tokenizer(_TEXT * _TOKENS, truncation=True, max_length=_TOKENS, return_tensors="pt").input_ids
        return Network(transformers.AutoModel.from_pretrained(NETWORKS[name])).eval(), x
    x = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return Network(transformers.AutoModelForImageClassification.from_pretrained(NETWORKS[name])).eval(), x


def _compiled(network: Any, backend: Any, mode: str, options: dict[str, Any] | None = None) -> Any:
    import torch
    import torch._inductor.config

    is_frozen = mode == "frozen"
    if backend == "inductor":
        # The option keeps the two modes' graphs apart. Dynamo reads only the global setting.
        compiled = torch.compile(network, options={"freezing": is_frozen}, dynamic=False)
        return torch._inductor.config.patch(freezing=is_frozen)(compiled.forward)
    own = {"fallback": False, "freeze": is_frozen, **(options or {})} if backend == "bitlathe" else None
    return torch.compile(network, backend=backend, options=own, dynamic=False)


def _onnx_runtime(network: Any, x: Any, threads: int) -> Callable[[Any], Any]:
    import onnxruntime
    import torch

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(network, (x,), path := Path(folder, "network.onnx"), input_names=["x"], dynamo=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _in_new_process(name: str, backend: str, mode: str, threads: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:  # Inductor keeps precompiled headers under TMPDIR.
        caches = dict.fromkeys(("BITLATHE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        environment = os.environ | caches | {"OMP_NUM_THREADS": str(threads)}
        done = subprocess.run(
            [sys.executable, __file__, name, backend, mode], capture_output=True, env=environment, text=True
        )
    if done.returncode:
        raise SystemExit(f"{backend} failed to compile {name}:\n{done.stderr}")
    seconds: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return seconds


def _first_call(name: str, backend: str, mode: str) -> dict[str, float]:
    """Our own share is from ATen's graph to the result: importing, compiling, packing the weights and running once."""
    import torch

    seconds = {"total": 0.0, "own": 0.0}

    def timed(share: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        seconds[share] += time.perf_counter() - start
        return result

    def timed_backend() -> Callable[..., Any]:
        from bitlathe.torch.backend import compile_aten, through_aten
        from bitlathe.torch.options import Options

        def compiler(*arguments: Any) -> Any:
            run: Any = partial(timed, "own", timed("own", compile_aten, options, *arguments))
            run._boxed_call = True
            return run

        options = Options.parse({"fallback": False, "freeze": mode == "frozen"})
        return lambda module, inputs: through_aten(module, inputs, options, compiler)

    network, x = _load(name)
    with torch.no_grad():
        timed(
            "total",
            lambda: _compiled(network, timed("own", timed_backend) if backend == "bitlathe" else backend, mode)(x),
        )
    return seconds


if __name__ == "__main__":
    print(json.dumps(_first_call(*sys.argv[1:])))
