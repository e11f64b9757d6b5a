"""Layers whose inputs are rounded to int8 by fixed scales, and products of plain bytes and bf16."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitlathe as bl
import bitlathe.torch
from bitlathe.torch.packed import Spec
from tests.support.torch_backend import assert_same, compiled, events, follows_eager  # noqa: F401


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3), nn.Linear(16, 5)
        self.branch = nn.Sequential(
            nn.Conv2d(16, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 16, 1)
        )

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head((self.branch(x) + x).relu().movedim(1, -1))


LAYERS = {
    "padded": (lambda: nn.Conv2d(32, 20, 3, 2, 1), (2, 32, 9, 8)),
    "grouped": (lambda: nn.Conv1d(24, 48, 5, padding=2, groups=2, bias=False), (1, 24, 11)),
    "linear": (lambda: nn.Linear(72, 33), (3, 5, 72)),
}


@pytest.mark.parametrize(
    ("name", "format"), [("padded", "int8"), ("grouped", "int7"), ("linear", "int8"), ("padded", "nf4")]
)
@torch.no_grad()
def test_a_layer_computes_on_its_rounded_inputs(name, format, target):
    """The reference is PyTorch's own fake quantisation, and its float layer."""
    make, shape = LAYERS[name]
    floats, x = make(), torch.randn(shape) + 1
    layer = bitlathe.torch.quantize(copy.deepcopy(floats), format, calibrate=[x * 0.8])
    scale, zero = Spec.of(layer.quantized.spec).fixed_point
    floats.weight.data = layer.weight.clone()
    correction = layer.quantized.offsets + floats.weight.flatten(1).sum(1) * zero * scale
    floats.bias = nn.Parameter(correction + (0 if floats.bias is None else floats.bias))
    expected = floats(torch.fake_quantize_per_tensor_affine(x, scale, zero, -128, 127))
    assert correction.abs().max() < 0.2
    assert_same([layer(x), compiled(layer, target=target)(x)], [expected] * 2, 1e-4)


@torch.no_grad()
def test_a_network_stays_in_bytes_and_near_its_floats():
    floats, examples = Residual().eval(), [torch.randn(2, 3, 12, 12) for _ in range(5)]
    model, x = bitlathe.torch.quantize(copy.deepcopy(floats), "int8", calibrate=examples), torch.randn(2, 3, 12, 12)
    for run in (model, compiled(model)):
        assert 0 < (run(x) - floats(x)).norm() < 0.02 * floats(x).norm()
    report = str(bl.explain(model, example_inputs=[x], options={"target": "znver5"}))
    assert report.count("vpdpbusd") >= 3
    (fresh := bitlathe.torch.quantize(Residual().eval(), "int8")).load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), model(x)) and torch.equal(copy.deepcopy(model)(x), model(x))


def test_calibration_changes_nothing_else_and_names_bad_examples():
    model, x = Residual(), torch.randn(2, 3, 8, 8)
    for examples, message in (([], "a list of examples"), (x, "a list of examples"), ([x * torch.inf], "not finite")):
        with pytest.raises(bl.BitlatheError, match=message):
            bitlathe.torch.quantize(model, "int8", calibrate=examples)
    assert type(model.head) is nn.Linear and not model.head._forward_pre_hooks
    bitlathe.torch.quantize(model, "int8", calibrate=[{"x": x}])
    assert model.training and model.branch[1].training and not model.branch[1].running_mean.any()
    state = model.state_dict()
    state["head.weight.inputs"][0] = -1
    with pytest.raises(bl.BitlatheError, match="no calibration"):
        model.load_state_dict(state)


@pytest.mark.parametrize("dynamic", [False, True])
def test_plain_bytes_and_bf16_take_the_dot_instructions(target, dynamic):
    a, b = torch.randint(-128, 128, (2, 3, 21, 70), dtype=torch.int8)
    for x in (a, b):
        torch._dynamo.mark_static(x, 2)
    follows_eager(lambda a, b: (torch._int_mm(a[0], b[1].T), a @ b.mT), a, b, dynamic=dynamic, target=target)
    assert torch.equal(
        bl.einsum("bik,bjk->bij", a, b.view(torch.uint8), target=target), a.long() @ b.view(torch.uint8).long().mT
    )
    follows_eager(F.linear, (a // 32).bfloat16(), (b[0] // 32).bfloat16(), target=target)


@pytest.mark.parametrize(("dtype", "instruction"), [(torch.int8, "vpdpbusd"), (torch.bfloat16, "vdpbf16ps")])
def test_explain_names_the_dot_instruction(dtype, instruction):
    x = torch.ones(64, 64, dtype=dtype)
    assert instruction in str(
        bl.explain(lambda a, b: a @ b.T, example_inputs=[x, x.clone()], options={"target": "znver5"})
    )


@torch.no_grad()
def test_a_layer_that_saw_only_zeros_keeps_float_inputs():
    floats, x = nn.Linear(32, 8), torch.randn(4, 32)
    with pytest.raises(bl.BitlatheError, match="a list of examples"):
        bitlathe.torch.quantize(copy.deepcopy(floats), "int8", calibrate=5)
    layer = bitlathe.torch.quantize(copy.deepcopy(floats), "int8", calibrate=[0 * x])
    torch.testing.assert_close(layer(x), floats(x), atol=0.02, rtol=0)
