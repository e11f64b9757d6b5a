"""What this back end needs of Dynamo, which has no hooks for it. Other back ends get what they would without us."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

from torch._dynamo.eval_frame import OptimizeContext, innermost_backend

from bitlathe.torch.recurrent_ops import tracing_recurrent_layers
from bitlathe.torch.uncompiled import enforcing


def hook_into_dynamo(backend: Callable[..., Any]) -> None:
    """Wrap Dynamo's decorator, so that functions which are compiled with this back end get what it needs."""
    decorate = OptimizeContext.__call__

    def decorate_for_backend(context: Any, function: Any) -> Any:
        compiled, given = decorate(context, function), innermost_backend(context.callback)
        if not isinstance(compiled, FunctionType) or getattr(given, "compiler_fn", None) is not backend:
            return compiled  # A module's `forward` comes here by itself.
        if not isinstance(convert := context.callback._torchdynamo_orig_backend, FunctionType):
            context.callback._torchdynamo_orig_backend = _with_recurrent_layers(convert)
        return enforcing(compiled, given.kwargs.get("options", {}))

    OptimizeContext.__call__ = decorate_for_backend


def _with_recurrent_layers(convert: Any) -> Callable[..., Any]:
    """Dynamo's converter of frames, but with recurrent layers allowed for as long as it traces and compiles one."""

    @wraps(convert)
    def converted(*args: Any, skip: int = 0, **kwargs: Any) -> Any:
        with tracing_recurrent_layers():
            return convert(*args, skip=skip + 1, **kwargs)

    converted._clone_with_backend = convert._clone_with_backend  # type: ignore[attr-defined]  # For DDP's buckets.
    return converted
