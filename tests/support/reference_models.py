"""The logits of transformers, which is the oracle for whole models."""

import numpy as np
import torch
import transformers

TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()  # Several chunks, and several pages.


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def reference_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0].numpy()
