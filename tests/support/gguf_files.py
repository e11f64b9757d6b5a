"""GGUF files, written by the gguf package, and texts for their tokenizers."""

import gguf
from gguf import GGMLQuantizationType as Type

from tests.support.arrays import normal

KEYS = {
    "llama.block_count": 1,
    "llama.context_length": 400,
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 256,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-3,
    "llama.rope.freq_base": 500.0,
    "llama.rope.dimension_count": 16,
}
EMBEDDING = {"token_embd.weight": (normal(259, 64), Type.F32)}
TEXTS = [
    "Hello, world! It's 2024, and they'RE paying 1234567.89 for it...",
    "  leading and trailing  \n\n\tdef f(x):\r\n        return x/2   ",
    "naïve café, 日本語のテキスト, привет 🙂🙂 ½ ٣",
    " ",
    "",
]


def write(path, keys=KEYS, tensors=EMBEDDING, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
