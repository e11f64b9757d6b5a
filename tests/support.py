"""What several test files share."""

import ctypes
import json
import math
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import settings

import bitlathe as bl
from bitlathe.backends.cpu.program import Launch, Program
from bitlathe.graph.pipeline import compile_graph
from bitlathe.ir.expr import Buffer
from bitlathe.ir.fingerprint import fingerprint
from bitlathe.ir.interpret import interpret
from bitlathe.ir.verify import verify
from bitlathe.runtime.loader import load_kernel
from bitlathe.runtime.sizes import evaluate, sizes_of
from bitlathe.targets.host import CPUS, find_target, host, runnable_targets

COMMAND = str(Path(sys.executable).with_name("bitlathe"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = list({find_target(name).family.name: name for name in [*runnable_targets(), host().name]}.values())
EVERY_FAMILY = list({family.name: name for name, (family, _) in CPUS.items()}.values())  # Whether or not it runs here.
OWN_3_BITS = bl.Format(bl.Table([-1, -0.55, -0.27, 0, 0.2, 0.42, 0.68, 1]), group=32)
USUAL_EXAMPLES = 100
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def examples(count):
    """Those of a Hypothesis test. The sample takes the same share of them as of the usual number."""
    return settings(max_examples=math.ceil(count * settings().max_examples / USUAL_EXAMPLES))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def guarded(array):
    """A copy that ends where an unreadable page begins, so that an overrun is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    raw = np.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), np.uint8)
    end = pages * mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, raw, end - array.nbytes)
    copy[...] = array
    return copy


def run_native(kernel, arrays, target=None, threads=2):
    """The arrays after the compiled kernel has run on copies of them."""
    copies = {buffer: guarded(array) for buffer, array in arrays.items() if isinstance(buffer, Buffer)}
    digest = fingerprint((kernel.parameters, kernel.body)).digest
    native = load_kernel(digest, lambda: kernel, find_target(target))
    Program([[Launch(native, kernel.parameters)]], [])(copies, threads)
    return copies


def run_graph(graph, inputs, target=None, threads=2):
    """The array of each output. Those of a CPU's call end at unreadable pages."""
    sizes, outputs = sizes_of(inputs, {}), {op.output for op in graph.operations} - graph.temporaries - inputs.keys()
    arrays = {y: np.ones([evaluate(extent, sizes) for extent in y.shape], y.dtype.numpy) for y in outputs} | inputs
    arrays = {buffer: values if buffer.strides else guarded(values) for buffer, values in arrays.items()}
    compile_graph(graph, "test", find_target(target)).program(arrays, threads)
    return arrays


def run_interpreted(kernel, arrays):
    copies = {key: np.copy(value) if isinstance(key, Buffer) else value for key, value in arrays.items()}
    interpret(verify(kernel), copies)
    return copies


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, env=os.environ | environment
    )


def bitlathe(*arguments, **environment):
    command = [sys.executable, "-m", "bitlathe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)


def save_llama(folder, dtype="float32", shard=None, model_type="llama", **overrides):
    """A random Llama or other model with awkward sizes, written by transformers, and a byte-level tokenizer."""
    import tokenizers
    import torch
    import transformers

    settings = {
        "vocab_size": 258,
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 400,
        "initializer_range": 0.15,
        "eos_token_id": 257,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Gains start as ones and biases as zeros, which would hide their misuse.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard or "1GB")

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE, "eos_token": "<|end|>"}))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensor(folder, name, change):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    tensors[name] = change(tensors[name].copy())
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / "model.safetensors")
