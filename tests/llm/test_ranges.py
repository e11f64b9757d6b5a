"""Keys and values of any magnitude survive the default f16 cache."""

import numpy as np
import pytest
import torch
import transformers

import bitlathe as bl
from tests.support.models import edit_tensor, save_llama

TOKENS = np.random.default_rng(0).integers(256, size=40).tolist()
LLAMA, GPT2 = "model.layers.0.self_attn", "transformer.h.0.attn"


def rescale(folder, name, where, factor):
    def change(tensor):
        tensor[where] *= np.float32(factor)
        return tensor

    edit_tensor(folder, name, change)


def all_values(folder, factor):
    rescale(folder, f"{LLAMA}.v_proj.weight", ..., factor)
    rescale(folder, f"{LLAMA}.o_proj.weight", ..., 1 / factor)


def one_pair_of_keys(folder, factor):
    """Elements 1 and 7 of the first key head, which three query heads read."""
    rescale(folder, f"{LLAMA}.k_proj.weight", [1, 7], factor)
    rescale(folder, f"{LLAMA}.q_proj.weight", [1, 7, 13, 19, 25, 31], 1 / factor)


def normed_keys(folder, factor):
    rescale(folder, f"{LLAMA}.k_norm.weight", ..., factor)
    rescale(folder, f"{LLAMA}.q_norm.weight", ..., 1 / factor)


def biased_value(folder, factor):
    rescale(folder, f"{GPT2}.c_attn.bias", 2 * 72 + 5, factor)
    rescale(folder, f"{GPT2}.c_proj.weight", 5, 1 / factor)


@pytest.mark.parametrize(
    ("model_type", "change", "factor", "target"),
    [
        ("llama", all_values, 2.0**18, None),
        ("llama", all_values, 2.0**-30, None),
        ("llama", one_pair_of_keys, 2.0**50, None),
        ("llama", one_pair_of_keys, 2.0**20, "emulate:sm_89"),
        ("qwen3", normed_keys, 2.0**20, None),
        ("gpt2", biased_value, 2.0**24, None),
    ],
)
def test_logits_match_transformers(model_type, change, factor, target, tmp_path):
    change(folder := save_llama(tmp_path, model_type=model_type, num_hidden_layers=1), factor)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    logits = bl.LLM(folder, cache="f16", target=target).logits(TOKENS)
    np.testing.assert_allclose(logits, model(torch.tensor([TOKENS])).logits[0], atol=0.02)
