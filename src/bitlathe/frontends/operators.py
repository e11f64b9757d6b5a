"""Our calls as custom operators of PyTorch's, which any back end can compile and autograd can differentiate.

An operator names its `Recording` by a key that no other process has, so no cache on disk can confuse two of them. A
weight is a tensor of its packed bytes. This is imported only once PyTorch itself is.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Final, TypeAlias, cast
from weakref import WeakKeyDictionary

import torch
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.library import custom_op

from bitlathe.backends.registry import backend_for
from bitlathe.errors import BitlatheError
from bitlathe.frontends.autograd import differentiated, may_skip_dispatch
from bitlathe.frontends.dlpack import GPU_ALIGNMENT
from bitlathe.frontends.kernels.specialisations import Specialisations
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.recording import Operand, Recording, called, record
from bitlathe.frontends.trace import wants_interpreter
from bitlathe.frontends.under_torch import ENTRIES, KNOWN, known
from bitlathe.frontends.weight import BY_ADDRESS, Weight, lend_to_torch, weight_over
from bitlathe.ir.derivatives import NoGradient
from bitlathe.targets.host import host

Tensor: TypeAlias = torch.Tensor
Arguments: TypeAlias = Mapping[int | str, Any]  # By position or keyword.

_keys: Final = WeakKeyDictionary[Recording, str]()
_launchers: Final = WeakKeyDictionary[Recording, Callable[..., Any]]()  # Each runs a kernel in place.

for _weight in [*BY_ADDRESS.values()]:  # Those that were made before PyTorch was imported.
    if _weight._tensor is None:
        lend_to_torch(_weight)


def key_of(recording: Recording) -> str:
    return _keys.get(recording) or _keys.setdefault(recording, known(recording))


@custom_op("bitlathe::call", mutates_args=())  # type: ignore[untyped-decorator]
def call(inputs: Sequence[Tensor], key: str) -> list[Tensor]:
    recording: Recording = KNOWN[key]
    return _run(recording, inputs[: len(recording.inputs)])  # Our own back end adds what the function captures.


def _run(recording: Recording, inputs: Sequence[Tensor]) -> list[Tensor]:
    aligned = [
        x if x.is_contiguous() and not x.data_ptr() % GPU_ALIGNMENT else x.clone(memory_format=torch.contiguous_format)
        for x in inputs
    ]
    return recording(*_values(recording, aligned))


@custom_op("bitlathe::launch", mutates_args=("written",))  # type: ignore[untyped-decorator]
def launch(read: Sequence[Tensor], written: Sequence[Tensor], key: str) -> None:
    """A kernel that needs no gradient, in place."""
    recording: Recording = KNOWN[key]
    _launchers[recording](*_values(recording, in_order(recording, read, written)))


def in_order(recording: Recording, read: Sequence[Any], written: Sequence[Any]) -> list[Any]:
    """A launch's operands as the recording's inputs."""
    sources = iter(read), iter(written)
    return [next(sources[at in recording.written]) for at in range(len(recording.inputs))]


def _values(recording: Recording, tensors: Sequence[Tensor]) -> list[Any]:
    def weight(buffer: Any, packed: Tensor) -> Weight:
        packing = backend_for(host()).packing(buffer.extents, buffer.format)
        return BY_ADDRESS.get(packed.data_ptr()) or weight_over(packed.numpy(), packing)

    return [weight(buffer, x) if buffer.format else x for buffer, x in zip(recording.inputs, tensors, strict=True)]


@call.register_fake  # type: ignore[untyped-decorator]
def _results(inputs: Sequence[Tensor], key: str) -> list[Tensor]:
    recording: Recording = KNOWN[key]
    example = next(x for x, buffer in zip(inputs, recording.inputs, strict=True) if not buffer.format)
    pairs = zip(recording.shapes([x.shape for x in inputs]), recording.results, strict=True)
    return [example.new_empty(shape, dtype=getattr(torch, buffer.dtype.numpy_name)) for shape, buffer in pairs]


@launch.register_fake  # type: ignore[untyped-decorator]
def _refuse_aliases(read: Sequence[Tensor], written: Sequence[Tensor], key: str) -> None:
    if _overlap(written, [*read, *written]):
        raise UnsupportedOperatorException(torch.ops.bitlathe.launch.default)  # Dynamo breaks its graph here.


def _overlap(written: Sequence[Tensor], every: Sequence[Tensor]) -> bool:
    """Whether a written tensor aliases another. In a graph, a kernel would not see its writes through the other."""
    return any(sum(torch._C._is_alias_of(x, other) for other in every) > 1 for x in written)


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.recording = KNOWN[inputs[1]]
    ctx.save_for_backward(*inputs[0])


def _gradients(ctx: Any, slopes: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    wanted = tuple(at for at, is_wanted in enumerate(needs) if is_wanted)
    seeds = [slope for slope, result in zip(slopes, ctx.recording.results, strict=True) if result.dtype.is_float]
    found = _eagerly([*ctx.saved_tensors, *seeds], key_of(ctx.recording.gradient(wanted)))
    return [*map(dict(zip(wanted, found, strict=True)).get, range(len(ctx.recording.inputs)))]


call.register_autograd(
    lambda ctx, slopes: (_gradients(ctx, slopes, ctx.needs_input_grad[0]), None), setup_context=_remember
)


class _Undispatched(torch.autograd.Function):  # type: ignore[misc]
    """`call` and its gradient, without the cost of PyTorch's dispatcher."""

    @staticmethod
    def forward(ctx: Any, key: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        _remember(ctx, (inputs, key), ())
        return tuple(_run(ctx.recording, inputs))

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, slopes, ctx.needs_input_grad[1:])


def _eagerly(inputs: Sequence[Tensor], key: str) -> Sequence[Tensor]:
    """`call`, by the shortest way that autograd and any tracer allow."""
    if not may_skip_dispatch(*inputs):
        return cast("Sequence[Tensor]", torch.ops.bitlathe.call(inputs, key))
    return _Undispatched.apply(key, *inputs) if torch.is_grad_enabled() else _run(KNOWN[key], inputs)


@cache
def recordings(entry: str) -> Specialisations[Recording]:
    """The recordings of one of `ENTRIES`, by its constant arguments and by the kinds of all its arguments."""
    function, writes, _ = ENTRIES[entry]

    def build(constants: Mapping[str, Any], kinds: tuple[tuple[int | str, Operand | None], ...]) -> Recording:
        arguments = {key: kind or constants[str(key)] for key, kind in kinds}
        name = getattr(getattr(arguments.get(0), "__wrapped__", function), "__name__", "function").strip("<>")
        recording, places = record(name, function, arguments, writes), [key for key, kind in kinds if kind]
        _launchers[recording] = lambda *values: called(function, arguments | dict(zip(places, values, strict=True)))
        return recording

    return Specialisations(lambda: None, build)


def recording_of(entry: str, arguments: Arguments, wanted: tuple[int, ...]) -> Recording:
    """`arguments` has an `Operand` for each array and weight. It raises `NoGradient` unless it can be an operator."""
    kinds = tuple((key, value if isinstance(value, Operand) else None) for key, value in arguments.items())
    try:
        if wants_interpreter() or arguments.get("target") is not None:
            raise BitlatheError("it does not run where its tensors are")
        recording = recordings(entry)({str(key): arguments[key] for key, kind in kinds if not kind}, kinds)
    except BitlatheError as error:  # If the call itself is wrong, it says so when it runs.
        raise NoGradient(str(error)) from error
    if not recording.results:
        raise NoGradient("it has no results")
    if wanted:
        recording.gradient(wanted)
    return recording


def operand(dtype: Any, shape: Sequence[int | None]) -> Operand:
    if (name := str(dtype).removeprefix("torch.")) not in ELEMENTS:
        raise NoGradient(f"it takes {dtype}")
    return Operand(ELEMENTS[name], tuple(shape))


def applied(joined: Sequence[Any], tensors: list[Tensor], has_gradients: bool) -> Any:
    """Call an operator, and return what the call would. `joined` is its key, `returns_tuple` and `written`."""
    key, returns_tuple, written = joined
    if not written:
        results = _eagerly(tensors, key)
        return tuple(results) if returns_tuple else results[0]
    outputs = [tensors[at] for at in written]
    if not has_gradients:
        return torch.ops.bitlathe.launch([x for at, x in enumerate(tensors) if at not in written], outputs, key)
    before = [x.clone() if at in written else x for at, x in enumerate(tensors)]  # The backward pass takes them.
    for output, result in zip(outputs, _eagerly(before, key), strict=True):
        output.copy_(result)
    return None


def with_gradients(entry: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An eager call that reads a tensor which needs a gradient. If it has none, a backward pass through it raises."""
    arguments, tensors = dict[int | str, Any]([*enumerate(args), *kwargs.items()]), list[Tensor]()
    try:
        with differentiated() as captured:
            for key, value in arguments.items():
                if isinstance(value, Weight | Tensor):
                    tensors.append(value._tensor if isinstance(value, Weight) else value)
                    arguments[key] = (
                        Operand(value.format, value.shape)
                        if isinstance(value, Weight)
                        else operand(value.dtype, value.shape)
                    )
            recording = recording_of(entry, arguments, tuple(at for at, x in enumerate(tensors) if x.requires_grad))
            is_plain = all(
                torch._C._has_storage(x) and not torch._C._functorch.is_functorch_wrapped_tensor(x) for x in tensors
            )
            if captured or not is_plain or _overlap([tensors[at] for at in recording.written], tensors):
                raise NoGradient("it reads a tensor in a way that the operator would not")
    except NoGradient:
        return ENTRIES[entry].function(*args, **kwargs)
    return applied((key_of(recording), recording.returns_tuple, recording.written), tensors, has_gradients=True)
