"""Work for each interface that takes arrays, with its peers. A `Draw` gives every size."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Final, NamedTuple

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from language import lesson
from matmul import matmul_n_bits
from method import OURS
from torch import nn

import bitlathe as bl
import bitlathe.torch
from bitlathe import lang

_CALLER: Final = """
int start(net_handle **net, const char *weights) { return net_open(net, weights, 0); }
int run(net_handle *net, const float *x, float *y) { return net_run(net, x, y); }
"""


@dataclass
class Draw:
    random: Random
    is_large: bool
    has_inductor: bool
    drawn: list[int] = field(default_factory=list)

    def __call__(self, small: int, large: int, multiple: int = 1) -> int:
        """A size within a factor of 1.5 of one of the two."""
        size = (large if self.is_large else small) * 1.5 ** self.random.uniform(-1, 1)
        self.drawn.append(max(round(size / multiple), 1) * multiple)
        return self.drawn[-1]


class Work(NamedTuple):
    sides: Mapping[str, Callable[[], Any]]  # Ours comes first, and must be near the second.
    tolerance: float = 1e-4
    as_array: Callable[[Any], Any] = lambda result: result


CASES: Final[dict[str, Callable[[Draw], Work]]] = {}


def case(name: str) -> Callable[[Callable[[Draw], Work]], Callable[[Draw], Work]]:
    return partial(CASES.setdefault, name)


def _normal(*shape: int) -> Any:
    return torch.randn(shape).numpy()


@case("Python: linear in int4")
def _linear(draw: Draw) -> Work:
    x, w = _normal(draw(2, 200), depth := draw(512, 3000, 32)), _normal(draw(512, 3000, 16), depth)
    ours = partial(bl.linear, x, bl.quantize(w, "int4_g32"), activations="int8_g32")
    return Work({OURS: ours, "ONNX Runtime": matmul_n_bits(x, w, torch.get_num_threads())}, 2e-2)


@case("Python: quantize to Q4_0")
def _quantize(draw: Draw) -> Work:
    w, kind = _normal(draw(256, 2000), draw(256, 2000, 32)), gguf.GGMLQuantizationType.Q4_0
    sides: Any = {OURS: partial(bl.quantize, w, "q4_0", method="nearest"), "gguf": partial(gguf.quantize, w, kind)}
    return Work(sides, 2e-2, lambda q: gguf.dequantize(q, kind) if isinstance(q, np.ndarray) else q.dequantize())


def _einsum(subscripts: str, sizes: dict[str, tuple[int, int]], dtype: Any, draw: Draw) -> Work:
    extents = {letter: draw(*pair) for letter, pair in sizes.items()}
    shapes = ([extents[letter] for letter in part] for part in subscripts.partition("->")[0].split(","))
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    sides = {OURS: partial(bl.einsum, subscripts, *tensors), "PyTorch": partial(torch.einsum, subscripts, *tensors)}
    if dtype == torch.float32:
        sides["NumPy"] = partial(np.einsum, subscripts, *(x.numpy() for x in tensors), optimize=True)
    return Work(sides, max(2 * torch.finfo(dtype).eps, 1e-4))


_SQUARE: Final = dict.fromkeys("ijk", (100, 900))
CASES["Python: einsum, a product"] = partial(_einsum, "ik,kj->ij", _SQUARE, torch.float32)
CASES["Python: einsum in bf16"] = partial(_einsum, "ik,jk->ij", _SQUARE, torch.bfloat16)
CASES["Python: einsum in f64"] = partial(_einsum, "ik,kj->ij", _SQUARE, torch.float64)
CASES["Python: einsum, a matrix by a vector"] = partial(
    _einsum, "ik,k->i", dict.fromkeys("ik", (300, 4000)), torch.float32
)
_HEADS: Final = {"h": (4, 12), "i": (40, 400), "j": (40, 400), "d": (32, 64)}
CASES["Python: einsum, batched"] = partial(_einsum, "ihd,jhd->hij", _HEADS, torch.float32)


def _peers(draw: Draw, function: Any, *inputs: Any) -> dict[str, Callable[[], Any]]:
    compiled = {"Inductor": torch.compile(function, dynamic=False)} if draw.has_inductor else {}
    return {name: partial(each, *inputs) for name, each in ({"eager": function} | compiled).items()}


@lang.function
def _rms_norm(x: Any, gain: Any) -> Any:
    return x * gain / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def _eager_rms_norm(x: Any, gain: Any) -> Any:
    return F.rms_norm(x, gain.shape, gain, 1e-6)


@case("Language: a function")
def _function(draw: Draw) -> Work:
    inputs = torch.randn(draw(16, 1000), width := draw(500, 2000)), torch.randn(width)
    return Work({OURS: partial(_rms_norm, *inputs)} | _peers(draw, _eager_rms_norm, *inputs))


def _gradient(run: Callable[[], Any], *leaves: Any) -> Any:
    with torch.enable_grad():
        y = run()
        return torch.autograd.grad(y, leaves, y.detach().roll(1, -1))[0]


@case("Language: a derived gradient")
def _derived(draw: Draw) -> Work:
    x = torch.randn(draw(16, 1000), width := draw(500, 2000), requires_grad=True)
    inputs = x, torch.randn(width, requires_grad=True)
    sides = {OURS: partial(_rms_norm, *inputs)} | _peers(draw, _eager_rms_norm, *inputs)
    return Work({name: partial(_gradient, run, *inputs) for name, run in sides.items()})


@case("Language: a kernel of attention")
def _kernel(draw: Draw) -> Work:
    (q, k, v), kernel = torch.randn(3, draw(4, 12), draw(128, 800, 64), 64), lesson(8)["attention"]

    def ours() -> Any:
        kernel(q, k, v, y := torch.empty_like(q), block=64)
        return y[None]

    return Work(
        {OURS: ours, "eager": partial(F.scaled_dot_product_attention, q[None], k[None], v[None], is_causal=True)}
    )


def _compiled(draw: Draw, function: Any, *inputs: Any) -> Work:
    ours = torch.compile(function, backend="bitlathe", dynamic=False)
    return Work({OURS: partial(ours, *inputs)} | _peers(draw, function, *inputs))


def _trained(draw: Draw, model: Any, x: Any) -> Work:
    sides = _compiled(draw, model, x).sides
    return Work({name: partial(_gradient, run, *model.parameters()) for name, run in sides.items()}, 1e-2)


def _transformer(draw: Draw) -> tuple[Any, Any]:
    width = draw(128, 640, 64)
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, batch_first=True)
    return layer, torch.randn(2, draw(20, 200), width)


def _convolutions(draw: Draw) -> tuple[Any, Any]:
    width, side = draw(24, 96, 8), draw(14, 56)
    layers = nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 3, 2, groups=width)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(width, 2 * width, 1)), torch.randn(2, width, side, side)


CASES["PyTorch: a transformer layer"] = lambda draw: _compiled(draw, (made := _transformer(draw))[0].eval(), made[1])
CASES["PyTorch: its training step"] = lambda draw: _trained(draw, *_transformer(draw))
CASES["PyTorch: convolutions"] = lambda draw: _compiled(draw, *_convolutions(draw))
CASES["PyTorch: their training step"] = lambda draw: _trained(draw, *_convolutions(draw))


@case("PyTorch: a GRU")
def _recurrent(draw: Draw) -> Work:
    layer = nn.GRU(width := draw(64, 400), width)
    draw.has_inductor = False  # It leaves the layer to eager mode, and Dynamo then skips the function for us too.
    return _compiled(draw, lambda x: layer(x)[0], torch.randn(draw(20, 80), draw(1, 12), width))


@case("PyTorch: embedding bags")
def _bags(draw: Draw) -> Work:
    bag = nn.EmbeddingBag(rows := draw(5000, 200_000), draw(32, 100, 4))
    return _compiled(draw, bag, torch.randint(rows, (draw(32, 1500), draw(10, 30))))


@case("PyTorch: scatter_add")
def _scatter(draw: Draw) -> Work:
    x, rows = torch.randn(draw(500, 30_000), draw(30, 100)), draw(100, 3000)
    ids = torch.randint(rows, (len(x), 1))
    return _compiled(draw, lambda x, ids: x.new_zeros(rows, x.shape[1]).scatter_add(0, ids.expand_as(x), x), x, ids)


@case("PyTorch: sort and cumsum")
def _sort(draw: Draw) -> Work:
    return _compiled(draw, lambda x: x.softmax(1).sort().values.cumsum(1), torch.randn(draw(2, 16), draw(1000, 30_000)))


@case("PyTorch: a quantised layer, in eager mode")
def _quantized(draw: Draw) -> Work:
    layer, x = nn.Linear(width := draw(512, 2500, 32), draw(512, 2500, 16)), torch.randn(draw(2, 100), width)
    theirs = matmul_n_bits(x.numpy(), layer.weight.detach().numpy(), torch.get_num_threads())
    layer.bias = None
    bitlathe.torch.quantize(layer, "int4_g32", activations="int8_g32")
    return Work({OURS: partial(layer, x), "ONNX Runtime": theirs}, 2e-2)


@case("C: two layers in f32")
def _exported(draw: Draw) -> Work:
    x, up = _normal(draw(4, 150), width := draw(128, 800)), _normal(width, hidden := draw(400, 3000))
    down, handle, y = _normal(hidden, width), ctypes.c_void_p(), np.empty_like(x)

    def layers(x: Any) -> Any:
        return np.maximum(x @ up, 0) @ down

    with tempfile.TemporaryDirectory() as folder:
        files, path = bl.export(layers, [x], Path(folder, "net")), Path(folder, "net.so")
        flags = "-shared", "-fPIC", "-O2", "-lm", "-pthread"
        command = "cc", files.object, "-include", files.header, "-xc", "-", "-o", path, *flags
        subprocess.run(command, input=_CALLER, text=True, check=True)
        if status := (library := ctypes.CDLL(str(path))).start(ctypes.byref(handle), bytes(files.weights)):
            raise SystemExit(f"the export does not open, with status {status}")
    call = partial(library.run, handle, *(ctypes.c_void_p(each.ctypes.data) for each in (x, y)))
    return Work({OURS: lambda: (call(), y)[1], "NumPy": partial(layers, x)})
