"""A tensor that knows its shape and type, and makes its values only when something needs them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch
from torch.utils._pytree import tree_map_only

from bitlathe.errors import BitlatheError

_PROPERTIES: Final = "shape dtype device layout ndim requires_grad grad is_cpu is_cuda is_meta is_nested is_sparse"
_METHODS: Final = "size dim numel nelement stride element_size is_floating_point is_contiguous __len__"
_NEED_NO_VALUES: Final = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
_WRITERS: Final = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


class ReadOnly(torch.Tensor):  # type: ignore[misc]
    _make: Callable[[], torch.Tensor]

    def __new__(cls, shape: Sequence[int], example: torch.Tensor, make: Callable[[], torch.Tensor]) -> "ReadOnly":
        tensor: ReadOnly = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=example.dtype, device=example.device)
        tensor._make = make
        return tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if function == torch.Tensor.data.__get__:
            return args[0]
        is_in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs.get("tensor")
        if (is_in_place and isinstance(first, cls)) or isinstance(kwargs.get("out"), cls):
            raise BitlatheError("a quantised weight cannot be changed in place. Assign a tensor to the layer's weight.")
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, named = tree_map_only(cls, lambda tensor: tensor._make(), (args, kwargs or {}))
        return function(*args, **named)
