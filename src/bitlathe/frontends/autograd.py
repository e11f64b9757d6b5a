"""What PyTorch's autograd is told of native code that has no derivative. Imported only once PyTorch itself is."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from bitlathe.errors import BitlatheError

_PLAIN: Final = torch.Tensor, torch.nn.Parameter


class _NoDerivative(torch.autograd.Function):  # type: ignore[misc]
    """Records that a tensor was computed from the `sources`, and raises if a gradient ever reaches it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.function = name
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            raise BitlatheError(
                f"{ctx.function} has no gradient, but the backward pass needs one. Call it under torch.no_grad() to "
                "make its results constants, or give its kernels a backward. Pass every tensor as an argument."
            )
        return (None,) * len(ctx.needs_input_grad)


class _Call:
    """One call of native code, and the tensors that need gradients among those that it has read."""

    def __init__(self, name: str) -> None:
        self.name, self.sources = name, list[torch.Tensor]()

    def read(self, values: Iterable[Any]) -> None:
        """Forward mode and tracers are refused at once, since they have no later pass."""
        for tensor in _tensors(values):
            if (is_scripted := torch.jit.is_tracing()) or torch._C._get_dispatch_mode(
                torch._C._TorchDispatchModeKey.PROXY
            ):
                tracer = "torch.jit.trace" if is_scripted else "make_fx"
                raise BitlatheError(f"{tracer} would record {self.name} as a constant. Use torch.compile.")
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise BitlatheError(f"{self.name} has no forward-mode derivative, but reads a dual tensor. Detach it.")
            if tensor.requires_grad and torch.is_grad_enabled():
                self.sources.append(tensor)

    def wrote(self, values: Iterable[Any]) -> None:
        for tensor in _tensors(values) if self.sources else ():
            if tensor.is_floating_point() and not _is_trained_leaf(tensor):
                _NoDerivative.apply(tensor, self.name, *self.sources)


_call: Final = ContextVar[_Call | None]("call", default=None)


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function, or a method of a user's function, and make its results depend on the tensors that it read."""
    named = getattr(args[0], "__wrapped__", function) if args else function
    call = _Call(getattr(named, "__name__", "the function"))
    call.read((*args, *kwargs.values()))
    token = _call.set(call)
    try:
        results = function(*args, **kwargs)
    finally:
        _call.reset(token)
    call.wrote(results if isinstance(results, tuple) else [results])
    return results


def needs_gradients() -> bool:
    """Whether the current call has read a tensor that needs a gradient."""
    return bool((call := _call.get()) and call.sources)


@contextmanager
def differentiated() -> Iterator[list[torch.Tensor]]:
    """Yield a list of the tensors that the current call reads from here on, and that need gradients.

    Unless the block raises, the call forgets its arguments, since an operator will give those their gradients.
    """
    call = _call.get()
    assert call
    arguments, call.sources = call.sources, []
    try:
        yield call.sources
    except BaseException:
        call.sources += arguments
        raise


class NotingReads(TorchFunctionMode):  # type: ignore[misc]
    """Within this, every tensor that is used counts as read by the current call."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if call := _call.get():
            call.read(args)
        return function(*args, **(kwargs or {}))


@contextmanager
def writing(values: Iterable[Any]) -> Iterator[None]:
    """Around the current call's writes to these arrays, some of which may be tensors."""
    call, written = _call.get() or _Call("the kernel"), _tensors(values)
    for leaf in filter(_is_trained_leaf, written):  # It has no history in which others' values could be recorded.
        if any(source is not leaf for source in call.sources):
            raise BitlatheError(
                f"{call.name} writes to a leaf tensor that requires a gradient, and takes another tensor that does. "
                "Call it under torch.no_grad()."
            )
    try:
        yield
    finally:
        torch.autograd.graph.increment_version(written)  # What autograd saved of them, or we packed, is stale.
        call.wrote(written)


def may_skip_dispatch(*tensors: torch.Tensor | None) -> bool:
    """Whether only autograd would notice an operator of these. Its dispatch takes longer than a small product."""
    if torch.compiler.is_compiling():
        return False
    is_watched = (
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )
    return not is_watched and all(
        x is None or (type(x) in _PLAIN and torch._C._has_storage(x) and not (x.is_meta or x.is_neg())) for x in tensors
    )


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _is_trained_leaf(tensor: torch.Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return bool(base.requires_grad and base.is_leaf)
