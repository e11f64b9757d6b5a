"""Where a call's arrays are, and so its target, its stream and the kind of its result."""

import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from bitlathe.backends.registry import backend_for
from bitlathe.decode.decoder import Decoder
from bitlathe.errors import BitlatheError, DeviceError
from bitlathe.formats.codec import Array
from bitlathe.frontends.array_libraries import TORCH, library_of
from bitlathe.frontends.arrays import NATIVE_TYPES, as_numpy, like, materialised, type_name
from bitlathe.frontends.dlpack import SAME_STREAM, gpu_of, on_gpu
from bitlathe.frontends.weight import Weight, peak_range, planes_of
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.ir.types import DType, f32, f64
from bitlathe.runtime.device import DeviceArray
from bitlathe.runtime.pool import thread_count
from bitlathe.runtime.program import Program
from bitlathe.runtime.sizes import NO_SIZES
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import find_target
from bitlathe.targets.nvidia import Gpu


class Placement:
    def __init__(self, arrays: Mapping[str, Any], example: Any, target: str | None) -> None:
        """`arrays` are by the names that an error would give them. The result is of the same kind as `example`."""
        homes = {name: gpu_of(value) for name, value in arrays.items()}
        if len(set(homes.values())) > 1:
            places = (f"{name} is on {'the CPU' if gpu is None else f'cuda:{gpu}'}" for name, gpu in homes.items())
            raise DeviceError(f"{', '.join(places)}. Move them to one device.")
        self.gpu = next(iter(homes.values()), None)
        self.target = find_target(target, self.gpu)
        self._example, self.library = example, library_of(example)
        self.stream = self.library.stream(self.gpu) if self.library and self.gpu is not None else 0

    def target_for(self, operands: Iterable[Any]) -> Cpu | Gpu:
        """The target, without any instruction that cannot hold the values of the weights among `operands`."""
        peaks = (peak_range(each) for each in operands if isinstance(each, Weight))
        self.target = backend_for(self.target).for_weights(peaks).target
        return self.target

    def read(self, value: Any, name: str, types: Mapping[str, DType] = NATIVE_TYPES) -> Array | DeviceArray:
        """With any strides, and copied only if native code could not read its elements as one of the `types`."""
        if self.gpu is not None:
            return self._on_gpu(value, name, types)
        values = as_numpy(value, name)
        if values.dtype.itemsize > f64.nbytes and f64 in types.values():
            raise BitlatheError(f"{name} holds {values.dtype}, which no target has. Convert it to float64.")
        dtype = types.get(type_name(values.dtype), f32).numpy
        return values if values.dtype == dtype and values.flags.aligned else values.astype(dtype)

    def new(self, shape: tuple[int, ...], dtype: np.dtype[Any], zeroed: bool = False) -> Any:
        """On a GPU it comes from the caller's own library, and so from its pool of memory."""
        if self.gpu is None:
            return (np.zeros if zeroed else np.empty)(shape, dtype)
        if self.library:
            return self.library.maker(self._example, shape, dtype, zeroed)()
        if not hasattr(self._example, "__array_namespace__"):
            raise BitlatheError(
                f"there is no way to make a result of type {type(self._example).__name__} on the GPU. "
                "Pass the arrays through torch.from_dlpack or cupy.from_dlpack."
            )
        library = self._example.__array_namespace__()
        make = library.zeros if zeroed else library.empty
        return make(shape, dtype=getattr(library, dtype.name), device=self._example.device)

    def returned(self, result: Any) -> Any:
        return like(self._example, result) if self.gpu is None else result

    def run(
        self,
        program: Program,
        arrays: Mapping[Buffer, Any],
        weights: Mapping[Decoder, Weight],
        threads: int | None = None,
        sizes: Mapping[Expr, int] = NO_SIZES,
    ) -> dict[Buffer, Any]:
        """Returns the arrays that the program was given: these, and then the planes of the weights."""
        given = dict(arrays)
        for decoder, weight in weights.items():
            given |= planes_of(weight, decoder, self.target, self.stream)
        call = partial(program, given, threads := thread_count(threads), self.stream, sizes)
        if self.library and self.gpu is None:
            self.library.on_threads(threads, call)
        else:
            call()
        # An unknown library's own streams are unknown too.
        if self.gpu is not None and not self.library and (device := backend_for(self.target).device):
            with device.current(self.stream):
                device.wait(self.stream)
        return given

    def _on_gpu(self, value: Any, name: str, types: Mapping[str, DType]) -> DeviceArray:
        library = library_of(value)
        stream = SAME_STREAM if library and library is self.library else self.stream
        if library is not TORCH:
            return on_gpu(value, name, stream, types)
        with sys.modules["torch"].cuda.device(self.gpu):  # It exports only from its current device.
            return on_gpu(materialised(value), name, stream, types)
