"""Models written by transformers, and changes to their files."""

import json

import numpy as np

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_llama(folder, dtype="float32", shard=None, model_type="llama", **overrides):
    """A random Llama or other model with awkward sizes, written by transformers, and a byte-level tokenizer."""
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
    return save_tokenizer(folder)


def save_tokenizer(folder):
    import tokenizers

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


WORDS = np.random.default_rng(0).choice(["the", "lathe", "turns", "bits", "é", "<|end|>", "\n"], 200)
TEXT = " ".join(WORDS)
