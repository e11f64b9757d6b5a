"""Architectures from transformers, small and with random weights. benchmarks/torch_models.py checks the real ones."""

import pytest
import torch
import transformers as t

from tests.support.sampling import sweep_over
from tests.support.torch_backend import assert_same, compiled, events  # noqa: F401

WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
VOCABULARY = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.2}


def text(length=12):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": torch.randint(99, (2, length)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(1, 3, 32, 32)}


def resnet():
    model = t.ResNetForImageClassification(t.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2]))
    model(torch.randn(4, 3, 32, 32) + 1)  # Its statistics are then not the identity.
    return model


MODELS = {
    "bert": (lambda: t.BertModel(t.BertConfig(**WIDTHS, **VOCABULARY)), text),
    "resnet": (resnet, image),
    "vit": (lambda: t.ViTForImageClassification(t.ViTConfig(**WIDTHS, image_size=32, patch_size=8)), image),
    "gpt2": (lambda: t.GPT2LMHeadModel(t.GPT2Config(n_embd=64, n_layer=2, n_head=4, **VOCABULARY)), text),
    "llama": (lambda: t.LlamaForCausalLM(t.LlamaConfig(**WIDTHS, **VOCABULARY, num_key_value_heads=2)), text),
}


@sweep_over("name", MODELS)
@torch.no_grad()
def test_the_forward_pass_is_one_native_call(name, events):  # noqa: F811
    model, inputs = MODELS[name][0]().eval(), MODELS[name][1]()
    assert_same(compiled(model)(**inputs)[0], model(**inputs)[0], 1e-4)
    assert events == ["compile", "prepare", "call"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_does_not_compile_for_each_token(name, events):  # noqa: F811
    model, inputs = MODELS[name][0]().eval(), text()
    settings = {"max_new_tokens": 24, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **settings)
    model.forward = compiled(model.forward, dynamic=True)
    result = model.generate(**inputs, **settings)
    assert_same((result.sequences, result.logits), (expected.sequences, expected.logits), 1e-3)
    assert (events.count("compile"), events.count("call")) == (2, 24)
