"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, as a product for all times and then one operator for each layer and direction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.library import custom_op

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.recurrent_layers import recurrent_layer
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, Size
from bitlathe.ir.types import DType, f32
from bitlathe.torch import quantized_ops
from bitlathe.torch.alone import Alone
from bitlathe.torch.operators.table import Site, aten, rule
from bitlathe.torch.packed import Spec
from bitlathe.torch.values import dtype_of

Tensor: TypeAlias = torch.Tensor

_KINDS: Final = {aten.lstm: "LSTM", aten.gru: "GRU", aten.rnn_tanh: "RNN_TANH", aten.rnn_relu: "RNN_RELU"}
_KEYS: Final = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd  # At which PyTorch writes a layer out.


class Parameter(NamedTuple):
    """A weight or a bias of a recurrent module. If it has the text of a `Spec`, the tensor is its packed bytes."""

    tensor: Tensor
    spec: str = ""


def is_native(x: Any, others: Sequence[Tensor], drops_out: bool) -> bool:
    """Whether a call is inference on a CPU, on a plain tensor."""
    if not isinstance(x, torch.Tensor) or drops_out or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    is_alike = all(each.is_cpu and each.dtype in (x.dtype, torch.uint8) for each in others)
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *others))
    is_narrow = x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return is_alike and is_narrow and not needs_gradient and bool(x.numel())


def layers(
    kind: str, x: Tensor, initial: Sequence[Tensor], parameters: Sequence[Parameter], has_biases: bool, directions: int
) -> tuple[Tensor, ...]:
    """The outputs for [times, batch, inputs], and each part of the last state. Parameters are in PyTorch's order."""
    count, lasts = len(parameters) // len(initial[0]), []
    for first in range(0, len(initial[0]), directions):
        outputs = []
        for at in range(first, first + directions):
            of_input, of_state, *others = parameters[at * count : (at + 1) * count]
            biases = [each.tensor for each in others[:2]] if has_biases else [None, None]
            weights = [of_state, *others[2 * has_biases :]]
            if of_input.spec:
                inputs = quantized_ops.linear(x, of_input.tensor, biases[0], of_input.spec)
            else:
                inputs = torch.nn.functional.linear(x, of_input.tensor, biases[0])
            tensors, specs = [each.tensor for each in weights], "\n".join([each.spec for each in weights])
            y, *last = _recur(inputs, [each[at] for each in initial], tensors, biases[1], specs, kind, at > first)
            outputs.append(y)
            lasts.append(last)
        x = torch.cat(outputs, -1) if directions > 1 else outputs[0]
    return x, *map(torch.stack, zip(*lasts, strict=True))


@contextmanager
def tracing_recurrent_layers() -> Iterator[None]:
    """Have Dynamo and AOTAutograd take recurrent layers as `layers` does. The caller holds Dynamo's lock."""
    stock = {(each, key): each.input.py_kernels[key] for each in _KINDS for key in _KEYS}
    may_unroll = torch._dynamo.config.allow_rnn

    def install(kernels: dict[Any, Callable[..., Any]]) -> None:
        for (operator, key), kernel in kernels.items():
            operator.input.py_kernels[key] = kernel
            operator.input._dispatch_cache.clear()

    install({at: partial(_decomposed, at[0], kernel if may_unroll else None) for at, kernel in stock.items()})
    try:
        with torch._dynamo.config.patch(allow_rnn=True):
            yield
    finally:
        install(stock)


def _decomposed(operator: Any, unrolled: Callable[..., Any] | None, *arguments: Any) -> Any:
    x, state, parameters, has_biases, _, dropout, is_training, is_bidirectional, is_batch_first = arguments
    initial = [state] if isinstance(state, torch.Tensor) else state
    if is_native(x, [*initial, *parameters], dropout and is_training):
        x, own = x.transpose(0, 1) if is_batch_first else x, [*map(Parameter, parameters)]
        y, *last = layers(_KINDS[operator], x, initial, own, has_biases, 1 + is_bidirectional)
        return y.transpose(0, 1) if is_batch_first else y, *last
    if unrolled:
        return unrolled(*arguments)
    raise UnsupportedOperatorException(operator.input)  # Dynamo breaks its graph here.


@custom_op("bitlathe::recur", mutates_args=())  # type: ignore[untyped-decorator]
def _recur(
    inputs: Tensor,
    initial: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: Tensor | None,
    specs: str,
    kind: str,
    is_reversed: bool,
) -> list[Tensor]:
    """`recurrent_layer`. The `weights` are the state's and any projection, with a line of `specs` for each."""
    results: list[Tensor] = _results(inputs, initial)
    shapes = tuple(each.shape for each in weights)
    widths = tuple(each.shape[-1] for each in (inputs, *initial))
    alone = _recurring(dtype_of(inputs.dtype), widths, shapes, bias is not None, specs, kind, is_reversed)
    alone.run(inputs, *initial, *weights, *([] if bias is None else [bias]), *results)
    return results


@_recur.register_fake  # type: ignore[untyped-decorator]
def _results(inputs: Tensor, initial: Sequence[Tensor], *_: Any) -> list[Tensor]:
    states = inputs.new_empty(inputs.shape[0], *initial[0].shape)
    return [states, *(inputs.new_empty(each.shape) for each in initial)]


def _layer(
    g: Graph,
    inputs: Buffer,
    initial: Sequence[Buffer],
    weights: Sequence[Buffer],
    bias: Buffer | None,
    specs: str,
    kind: str,
    is_reversed: bool,
) -> list[Buffer]:
    def linear(w: Buffer, spec: str, own_bias: Buffer | None, x: Buffer) -> Buffer:
        def element(m: Expr, n: Expr) -> Expr:
            return reduce(Op.ADD, w.shape[1], lambda k: x[m, k].cast(f32) * w[n, k].cast(f32))

        if spec:
            return nn.linear(g, nn.convert(g, x, Spec.of(spec).activations), w, own_bias)
        y = g.compute("product", (x.shape[0], w.shape[0]), element)
        return nn.add(g, y, own_bias) if own_bias else y

    recur, *project = (partial(linear, *each) for each in zip(weights, specs.split("\n"), (bias, None), strict=False))
    return recurrent_layer(g, kind, inputs, initial, recur, next(iter(project), None), is_reversed)


@rule(torch.ops.bitlathe.recur.default)
def _rule(
    site: Site, inputs: Buffer, initial: Sequence[Buffer], weights: Sequence[Buffer], bias: Any, specs: str, *rest: Any
) -> list[Buffer]:
    pairs = zip(weights, specs.split("\n"), strict=True)
    own = [quantized_ops.weight_at(site, weight, Spec.of(spec)) if spec else weight for weight, spec in pairs]
    return _layer(site.g, inputs, initial, own, bias, specs, *rest)


@lru_cache(maxsize=256)
def _recurring(
    dtype: DType, widths: tuple[int, ...], shapes: tuple[Any, ...], has_bias: bool, specs: str, *rest: Any
) -> Alone:
    g, batch, pairs = Graph(), Size("batch"), zip(shapes, specs.split("\n"), strict=True)
    inputs = array("inputs", dtype, Size("times"), batch, widths[0])
    initial = [array("initial", dtype, batch, width) for width in widths[1:]]
    weights = [Spec.of(spec).buffer() if spec else array("weight", dtype, *shape) for shape, spec in pairs]
    bias = array("bias", dtype, widths[0]) if has_bias else None
    results = _layer(g, inputs, initial, weights, bias, specs, *rest)
    return Alone(g, [inputs, *initial, *weights, *filter(None, [bias])], results, torch.device("cpu"))
