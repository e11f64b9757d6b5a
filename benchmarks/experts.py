"""Random models with experts or recurrent layers: checkpoints to time beside the peers, and how such a model scales.

`write` makes a checkpoint for llama.cpp's converter. `memory` takes a GGUF file of one layer, and repeats that layer.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import hf_hub_download
from method import print_table
from random_llama import write_shards
from scale import SMALL_MODELS, compile_model, generate, in_child

_WIDE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-30b-layer": _WIDE,
    "128-experts": _WIDE
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "moe_intermediate_size": 384,
        "vocab_size": 49152,
    },
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "num_hidden_layers": 32,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
    },
}
EXPERT_COUNTS = (8, 32, 128, 512)
_PROMPT_TOKENS = 512  # Enough to reach nearly every expert.


def write_random(folder: Path, shape: Mapping[str, Any], is_hollow: bool = False) -> None:
    """transformers gives the tensors' names and shapes, and a small model the tokenizer."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    tensors = dict(each for name, tensor in model.named_parameters() for each in _as_saved(name, tuple(tensor.shape)))
    write_shards(folder, config.to_dict() | {"architectures": [type(model).__name__]}, [tensors], is_hollow)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMALL_MODELS[0], name), folder / name)


def _as_saved(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """A checkpoint has a matrix for each expert and projection, where transformers holds them in two tensors."""
    layer, experts, own = name.partition(".experts.")
    if not experts:
        yield name, shape
        return
    parts = own.removesuffix("_proj").split("_")
    for expert in range(shape[0]):
        yield from ((f"{layer}{experts}{expert}.{p}_proj.weight", (shape[1] // len(parts), shape[2])) for p in parts)


def repeat_layer(source: Path, destination: Path, layers: int) -> None:
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(destination, architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, layers if key.endswith(".block_count") else field.contents(), *field.types)
    for tensor in reader.tensors:
        for name in dict.fromkeys(tensor.name.replace("blk.0.", f"blk.{layer}.") for layer in range(layers)):
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def report_memory(file: Path, layers: int) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        repeat_layer(file, model := Path(scratch, "model.gguf"), layers)
        run = partial(generate, model, None, _PROMPT_TOKENS)
        costs = {state: in_child(Path(scratch, "cache"), run) for state in ("Empty cache", "Warm cache")}
        print_table(
            [f"{layers} layers, {model.stat().st_size / 1e9:.2f} GB packed", "Peak memory, GB", "Seconds"],
            [[state, f"{cost.peak_bytes / 1e9:.2f}", f"{cost.seconds:.1f}"] for state, cost in costs.items()],
        )


def report_compiling(rounds: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in EXPERT_COUNTS:
            shape = _WIDE | {"num_experts": count, "num_hidden_layers": 4}
            write_random(model := Path(scratch, str(count)), shape, is_hollow=True)
            runs = [in_child(model / f"cache{each}", partial(compile_model, model)).result for each in range(rounds)]
            rows.append([str(count), str(runs[0][1]), f"{statistics.median(seconds for seconds, _ in runs):.2f}"])
    print_table(["Experts", "Kernels", "Seconds to compile"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    write, memory, compiling = map(commands.add_parser, ("write", "memory", "compiling"))
    write.add_argument("shape", choices=SHAPES)
    write.add_argument("folder", type=Path)
    memory.add_argument("file", type=Path)
    memory.add_argument("--layers", type=int, default=48)
    compiling.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.command == "write":
        write_random(arguments.folder, SHAPES[arguments.shape])
    elif arguments.command == "memory":
        report_memory(arguments.file, arguments.layers)
    else:
        report_compiling(arguments.rounds)


if __name__ == "__main__":
    main()
