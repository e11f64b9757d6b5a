"""GGUF's codebook and ternary types beside their peers, on two random layers of SmolLM2-1.7B's shape."""

import argparse
import shlex
import tempfile
from functools import partial
from pathlib import Path
from typing import Final

import gguf
import numpy as np
from method import OURS, Rate, in_turn, print_table
from models import llama_bench

from bitlathe.formats.codec import Array
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.timing import decode_rate, prompt_rate

TYPES: Final = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0"]
WIDTH, HIDDEN, LAYERS, VOCABULARY, PROMPT, DECODE = 2048, 8192, 2, 256, 256, 32
SHAPES: Final = {
    **{f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")},
    **dict.fromkeys(("ffn_gate", "ffn_up"), (HIDDEN, WIDTH)),
    "ffn_down": (WIDTH, HIDDEN),
}


def write_model(path: Path, type: gguf.GGMLQuantizationType) -> None:
    random, (size, nbytes) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[type]
    blocks = random.integers(256, size=(1 << 16, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, type)).max(axis=1)
    blocks = blocks[(peaks > 0.01) & (peaks < 0.2)]

    def matrix(rows: int, columns: int) -> Array:
        return np.asarray(random.choice(blocks, rows * columns // size)).reshape(rows, -1)

    writer = gguf.GGUFWriter(path, "llama")
    counts = {"context_length": 1024, "embedding_length": WIDTH, "block_count": LAYERS, "feed_forward_length": HIDDEN}
    for key, count in (counts | {"attention.head_count": 32, "vocab_size": VOCABULARY}).items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    writer.add_tensor("token_embd.weight", random.standard_normal((VOCABULARY, WIDTH)).astype(np.float16))
    for name in ("output_norm", *(f"blk.{n}.{part}_norm" for n in range(LAYERS) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        for name, shape in SHAPES.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix(*shape), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare(path: Path, peers: dict[str, str], rounds: int) -> list[str]:
    """For a prompt and for decoding: our tokens a second, the best peer's, and the ratio."""
    engine, cells = Engine(path, Precision()), []
    for rate, tokens, work in ((prompt_rate, PROMPT, f"-p {PROMPT} -n 0"), (decode_rate, DECODE, f"-p 0 -n {DECODE}")):
        flags = ["-m", str(path), "-t", str(engine.threads), *work.split()]
        sides: dict[str, Rate] = {
            name: partial(llama_bench, [*shlex.split(each), *flags]) for name, each in peers.items()
        }
        rates = in_turn({OURS: partial(rate, engine.load(), tokens), **sides}, rounds)
        best = max(peers, key=rates.__getitem__)
        cells += [f"{rates[OURS]:,.0f}", f"{rates[best]:,.0f} ({best})", f"{rates[OURS] / rates[best]:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--llama-bench", nargs=2, action="append", required=True, metavar=("NAME", "COMMAND"))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.types:
            write_model(path := Path(folder, f"{name}.gguf"), gguf.GGMLQuantizationType[name])
            rows.append([name, *compare(path, dict(arguments.llama_bench), arguments.rounds)])
    print_table(["Type", "Prompt", "Peer", "Ratio", "Decode", "Peer", "Ratio"], rows)


if __name__ == "__main__":
    main()
