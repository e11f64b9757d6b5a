"""LSTM, GRU and RNN, and quantised tables."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import bitlathe as bl
import bitlathe.torch
from tests.support.torch_backend import assert_same, compiled, events, follows_eager  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "two layers": (lambda: nn.LSTM(32, 64, 2), (9, 3, 32)),
    "projected": (lambda: nn.LSTM(32, 40, proj_size=9, bias=False, bidirectional=True), (5, 32)),
    "GRU": (lambda: nn.GRU(32, 33, 2, batch_first=True, bidirectional=True), (3, 7, 32)),
    "one step": (lambda: nn.RNN(32, 17, nonlinearity="relu"), (1, 2, 32)),
    "Elman": (lambda: nn.RNN(32, 16, 2, dropout=0.5).eval(), (6, 1, 32)),
}


def twice(layer):
    return lambda x: layer(x.cos(), layer(x)[1])


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_recurrent_layer(name, freeze):
    make, shape = LAYERS[name]
    follows_eager(twice(make()), torch.randn(shape), tolerance=1e-5, freeze=freeze)


@pytest.mark.parametrize(("kind", "dtype"), [(nn.LSTM, torch.float32), (nn.GRU, torch.bfloat16)])
@torch.no_grad()
def test_every_length_runs_one_program(kind, dtype, events):  # noqa: F811
    layer = kind(12, 24, bidirectional=True, dtype=dtype)
    run = compiled(lambda x: layer(x), dynamic=True)
    for shape in ((5, 3, 12), (200, 7, 12), (2, 2, 12)):
        assert_same(run(x := torch.randn(shape, dtype=dtype)), layer(x), 1e-5 if dtype == torch.float32 else 2e-2)
    assert events.count("compile") == 1


def test_what_is_not_native_runs_in_pytorch():
    layer, x = nn.LSTM(8, 16), torch.randn(5, 2, 8)
    run = torch.compile(lambda x: layer(x * 2)[0].sum(), backend="bitlathe")
    assert_same(*(torch.autograd.grad(y, [*layer.parameters()]) for y in (run(x), layer(x * 2)[0].sum())), 1e-5)
    packed = pack_sequence([x[:, 0], x[:3, 1]])
    with torch.no_grad():
        assert_same(torch.compile(lambda x: layer(x)[1], backend="bitlathe")(packed), layer(packed)[1], 1e-6)


@torch.no_grad()
def test_other_back_ends_are_left_as_they_were():
    layer, x = nn.GRU(8, 16), torch.randn(5, 2, 8)
    compiled(lambda x: layer(x))(x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)(x)


def decoded(quantized, original):
    """The float module with the values that the quantised one has."""
    for name, parameter in original.named_parameters():
        parameter.data = getattr(quantized, name).clone()
    return original


@pytest.mark.parametrize("name", ["two layers", "projected", "GRU"])
def test_a_quantised_recurrent_layer(name):
    make, shape = LAYERS[name]
    layer, x = bitlathe.torch.quantize(make(), "int4_g32"), torch.randn(shape)
    floats = decoded(layer, make())
    assert not any(parameter.dim() > 1 for parameter in layer.parameters())
    (fresh := bitlathe.torch.quantize(make(), "int4_g32")).load_state_dict(layer.state_dict())
    with torch.no_grad():
        for run in (twice(layer), compiled(twice(layer)), twice(fresh), twice(pickle.loads(pickle.dumps(layer)))):
            assert_same(run(x), twice(floats)(x), 1e-5)
    x.requires_grad_()
    assert_same(*(torch.autograd.grad(each(x)[0].sum(), x) for each in (layer, floats)), 1e-5)


@torch.no_grad()
def test_the_option_quantises_a_recurrent_layer_s_weights():
    layer, x = nn.LSTM(32, 64), torch.randn(9, 3, 32)
    expected = bitlathe.torch.quantize(copy.deepcopy(layer), "int4_g32")(x)
    assert_same(compiled(lambda x: layer(x), weights="int4_g32")(x), expected, 1e-5)


@pytest.mark.parametrize(
    ("mode", "padding", "format"), [("sum", None, "int8"), ("mean", 3, "int4_g32"), ("max", 0, "nf4")]
)
@torch.no_grad()
def test_a_quantised_bag(mode, padding, format):
    def make():
        return nn.EmbeddingBag(50, 64, mode=mode, padding_idx=padding)

    bag = bitlathe.torch.quantize(make(), format)
    floats, ids, offsets = decoded(bag, make()), torch.randint(8, (24,)) ** 2, torch.tensor([0, 5, 5, 17])
    for inputs in ((ids, offsets, torch.randn(24) if mode == "sum" else None), (ids.view(4, 6),)):
        for run in (bag, compiled(lambda *inputs: bag(*inputs))):
            assert_same(run(*inputs), floats(*inputs), 1e-5)
    with pytest.raises(IndexError, match="50 rows"):
        bag(ids + 45, offsets)


def test_tables_and_recurrent_layers_are_quantised_only_on_request():
    model = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 512), nn.GRU(512, 4))
    bitlathe.torch.quantize(model, "int8")
    assert [type(layer).__name__ for layer in model] == ["Embedding", "QuantizedLinear", "GRU"]
    bitlathe.torch.quantize(model, "int8", also=[nn.Embedding, nn.GRU])
    assert all(type(layer).__name__.startswith("Quantized") for layer in model)
    assert_same(model[0](ids := torch.tensor([[1, 9], [0, 1]])), model[0].weight.clone()[ids])
    with pytest.raises(bl.BitlatheError, match="max_norm"):
        bitlathe.torch.quantize(nn.Embedding(10, 32, max_norm=1), "int8")
