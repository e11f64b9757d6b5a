"""PyTorch modules: exported and called from C, and explained."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import bitlathe as bl
from bitlathe.torch import quantize
from tests.support.c_callers import called
from tests.support.commands import python
from tests.support.sampling import sweep_over
from tests.support.toolchains import toolchain


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def results_in_c(files, inputs, wanted, target="generic"):
    raw, results = bytearray(called(files, [x.numpy() for x in inputs], toolchain(target))), []
    for each in wanted:
        results.append(torch.frombuffer(raw[: each.nbytes], dtype=each.dtype).view(each.shape))
        del raw[: each.nbytes]
    assert not raw
    return results


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(50, 32), nn.Linear(32, 96), nn.Linear(32, 7)
        self.register_buffer("offsets", torch.randn(40, 20).T[2:11, 4:36])  # With strides, and inside its storage.

    def forward(self, ids, keep, scale):
        q, k, v = self.mix(self.table(ids) + self.offsets).view(2, 9, 3, 2, 16).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, keep[:, None, None])
        scores = self.head(attended.transpose(1, 2).flatten(2)) * scale
        return {"scores": scores, "tags": scores.argmax(-1)}


def test_a_quantised_module_with_token_ids(tmp_path):
    model, ids, keep = Tagger(), torch.randint(50, (2, 9), dtype=torch.int32), torch.rand(2, 9) < 0.7
    quantize(model.mix, "int4_g32", activations="int8_g32")
    examples = {"ids": torch.zeros_like(ids), "scale": 2.0, "keep": torch.ones_like(keep)}
    files = bl.export(model, examples, tmp_path / "net", target="generic")
    assert "const int32_t *in_ids, const uint8_t *in_keep, float *out_result0, int64_t" in files.header.read_text()
    wanted = [*model(ids, keep, 2.0).values()]
    assert_close(results_in_c(files, [ids, keep], wanted), wanted, atol=1e-4, rtol=0)
    for wrong in (50, -1, 2**31 - 1):
        ids[1, 8] = wrong
        (tmp_path / "input").write_bytes(ids.numpy().tobytes() + keep.numpy().tobytes())
        result = toolchain("generic").run(tmp_path, files.weights)
        assert result.returncode == 5 and b"out of" in result.stderr


def test_constants_are_folded_and_packed_for_another_cpu(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(), nn.Flatten(), nn.Linear(400, 3)
    )
    x = torch.randn(2, 3, 5, 4)
    model(3 * x + 1)  # For statistics that matter.
    files = bl.export(model.eval(), x.numpy(), tmp_path / "net", target="neoverse-n1")
    assert model[1].running_var.numpy().tobytes() not in files.weights.read_bytes()
    assert_close(results_in_c(files, [x], [model(x)], "neoverse-n1"), [model(x)])


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(8, 4, bias=False)
        self.register_buffer("scale", torch.tensor([2, torch.inf, 3, -torch.inf]))

    def forward(self, x):
        return super().forward(x) * self.scale


def test_an_infinite_scale_is_not_folded_into_a_sum(tmp_path):
    model, x = Scaled(), torch.randn(3, 8)
    files = bl.export(model, x, tmp_path / "net", target="generic")
    assert_close(results_in_c(files, [x], [model(x)]), [model(x)])


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(32, 32), nn.Linear(32, 8), function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def scanned_twice(x):
    return x.logcumsumexp(0).logcumsumexp(1)


@pytest.mark.parametrize(
    ("model", "examples", "message"),
    [
        (Calls(scanned_twice), torch.ones(4, 32), r"aten.logcumsumexp.\w+ \(2\): it has no rule"),
        (Calls(lambda x: x if x.sum() > 0 else -x), torch.ones(4, 32), "cannot trace Calls"),
        (Calls(nn.BatchNorm1d(32)), torch.ones(4, 32), "cannot trace|PyTorch"),
        (Calls(nn.Dropout()), torch.ones(4, 32), "PyTorch"),
        (Calls(torch.relu), torch.ones(4, 31), "cannot trace Calls"),
        (Calls(torch.relu), [torch.ones(4, 32)] * 2, "cannot take 2 examples"),
        (Calls(torch.relu), torch.ones(0, 32), "is empty"),
        (Calls(torch.relu), torch.ones(4, 32, dtype=torch.complex64), "complex64"),
        (Calls(torch.relu), torch.ones(4, 32, device="meta"), "x is on meta"),
    ],
)
def test_what_cannot_be_exported_is_named(model, examples, message, tmp_path):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(bl.BitlatheError, match=message):
        bl.export(model, examples, tmp_path / "net")
    assert not [*tmp_path.iterdir()]
    assert_close(dict(model.state_dict()), before)


def test_export_and_explain_do_not_import_torch():
    assert (
        python("import bitlathe as bl, sys; bl.export, bl.explain; print('torch' in sys.modules)").stdout == "False\n"
    )


def test_explain_lists_kernels_and_fallbacks():
    explanation = bl.explain(Calls(scanned_twice), example_inputs=torch.ones(4, 32), weights="int4_g32")
    found = json.loads(json.dumps(explanation.to_dict()))
    (fallback,) = found["fallbacks"]
    assert fallback["operator"].startswith("aten.logcumsumexp") and (fallback["uses"], fallback["reason"]) == (
        2,
        "it has no rule",
    )
    assert [(k["kind"], k["decoder"][:8]) for k in found["kernels"]] == [("contraction", "int4_g32")] * 2
    for text in (str(explanation), explanation.to_html()):
        assert fallback["operator"] in text and "it has no rule" in text and "int4_g32 packed as" in text
    assert "kernel contraction" in explanation.emit("ir")


@pytest.mark.parametrize("target", [None, "sm_80"])
def test_a_quantised_layer_takes_its_epilogue(target):
    model = quantize(Calls(torch.relu), "nf4")
    explanation = bl.explain(model, example_inputs=[np.ones((4, 32), np.float32)], options={"target": target})
    assert "No fallbacks" in str(explanation)
    kernels = explanation.to_dict()["kernels"]
    assert sum(k["calls"] for k in kernels if "nf4" in k["decoder"]) == 2
    assert sum(k["calls"] for k in kernels) <= (4 if target else 3)  # The others convert activations.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "takes example_inputs"),
        ({"example_inputs": torch.ones(32), "memory": 4096}, "no sizes"),
        ({"example_inputs": torch.ones(32), "weights": "nf4", "options": {"weights": "nf4"}}, "given both"),
        ({"example_inputs": torch.ones(32), "options": {"wieghts": "nf4"}}, "no option 'wieghts'"),
        ({"example_inputs": torch.ones(31)}, "cannot trace Calls"),
    ],
)
def test_explain_names_mistakes(arguments, message):
    with pytest.raises(bl.BitlatheError, match=message):
        bl.explain(Calls(torch.relu), **arguments)


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}


@torch.no_grad()
@sweep_over(
    ("config", "dtype", "heads"),
    [
        (transformers.BertConfig(vocab_size=50, **SMALL), torch.float32, 8),
        (transformers.GPT2Config(vocab_size=50, n_embd=32, n_head=4, n_layer=1), torch.float32, 8),
        (transformers.ViTConfig(image_size=12, patch_size=4, **SMALL), torch.float32, 8),
        (transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, **SMALL), torch.bfloat16, 4),
    ],
    ids=["bert", "gpt2", "vit", "llama"],
)
def test_the_eager_attention_of_transformers_is_recognised(config, dtype, heads):
    model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=dtype).eval()
    inputs = {"input_ids": torch.randint(50, (2, 10)), "attention_mask": (torch.arange(10) < torch.tensor([[10], [7]]))}
    inputs = {"pixel_values": torch.randn(2, 3, 12, 12)} if config.model_type == "vit" else inputs
    kernels = bl.explain(model, example_inputs=inputs).to_dict()["kernels"]
    assert [k["loops"]["head"] for k in kernels if k["kind"] == "attention"] == [heads]
