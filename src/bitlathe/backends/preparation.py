"""The early stage of a plan, compiled: it folds, packs and quantises constants into the buffers that the plan reads."""

from dataclasses import replace

import numpy as np

from bitlathe.backends.shared_constants import derivation_of, producers_of
from bitlathe.decode.decoder import Decoder
from bitlathe.formats.codec import Array
from bitlathe.graph.backend import Backend
from bitlathe.graph.graph import Graph
from bitlathe.graph.passes.pack_weights import packing_kernel
from bitlathe.graph.pipeline import Lowering, lower
from bitlathe.graph.plan import Plan
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer
from bitlathe.progress import silent
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.packer import pack
from bitlathe.runtime.device import DeviceArray, Stream
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.program import Arrays, Program


class Preparation:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        """It runs on `backend`, and packs as the plan says, which may be for another target."""
        stages, self._backend = plan.stages, backend
        early = Graph(list(stages.early.operations), set(stages.early.temporaries))
        readers, planes, self.quantized = list(stages.late.operations), list[Buffer](), list[QuantizedWeight]()
        for weight, decoder in plan.weights.items():
            if (source := stages.weights.get(weight)) and decoder.packing.format.is_scaled:
                readers.append(source)
                self.quantized.append(QuantizedWeight(source, decoder, backend))
            elif source:
                early.update(packing_kernel(source, decoder))
                planes += decoder.planes
        read = dict.fromkeys(buffer for reader in readers for buffer in reader.reads if buffer in early.temporaries)
        early.temporaries.difference_update(read)
        self.results, self._biases = [*read, *planes], [bias for bias in stages.biases if bias in read]
        self._program = _compile_once(early, "constants", backend) if self.results else None

        producers, target = producers_of(early), backend.target
        self.derivations = {buffer: derivation_of(producers[buffer], producers, target) for buffer in self.results}
        for each in self.quantized:
            for number, plane in enumerate(each.decoder.planes):
                self.derivations[plane] = derivation_of(each.source, producers, (target, each.decoder.packing, number))

    def fill(self, arrays: Arrays, threads: int, stream: Stream = 0) -> bool:
        """Write its `results`, which are among the `arrays`. False if a scale that went into a weight is infinite.

        Inside a sum, such a scale would make NaN of an infinite result, so the graph must be lowered without folding.
        """
        if self._program:
            self._program(taken_by(self._program, arrays), threads, stream)
        return all(self._is_finite(arrays[bias], stream) for bias in self._biases)

    def _is_finite(self, array: Array | DeviceArray, stream: Stream) -> bool:
        if isinstance(array, DeviceArray):
            device = self._backend.device
            assert device
            with device.current(stream) as is_captured:
                if is_captured:  # Nothing runs until the caller's graph does, so there is nothing to read.
                    return True
                address, array = array.address, np.empty(array.shape, array.dtype)
                device.download(address, array, stream)
        return bool(np.isfinite(array).all())


class QuantizedWeight:
    """A constant that is rounded to a scaled format. It has its own program, so only one is ever held in f32."""

    def __init__(self, source: Compute, decoder: Decoder, backend: Backend) -> None:
        self.source, self.decoder, self._device = source, decoder, backend.device
        self._matrix = replace(source.output, format=None)
        graph = Graph([replace(source, place=self._matrix[source.place.indices])])
        self._program = _compile_once(graph, "weight", backend)

    def fill(self, arrays: Arrays, threads: int, stream: Stream) -> None:
        """Quantise the weight into its planes, which are among the `arrays`."""
        values, packing = np.zeros(self._matrix.extents, np.float32), self.decoder.packing
        self._program({**taken_by(self._program, arrays), self._matrix: values}, threads, stream)
        places = [arrays[plane] for plane in self.decoder.planes]
        planes = tuple(each if isinstance(each, np.ndarray) else allocate(each.shape, each.dtype) for each in places)
        for start, stop in packing.pieces():
            pack(planes, encode(values[start:stop], packing.format, name=self._matrix.name), packing, start)
        if device := self._device:
            with device.current(stream):
                for plane, place in zip(planes, places, strict=True):
                    assert isinstance(place, DeviceArray)
                    device.upload(plane, stream, place.owner)
                device.wait(stream)  # Any stream may use them next.


def taken_by(program: Program, arrays: Arrays) -> dict[Buffer, Array | DeviceArray]:
    return {buffer: array for buffer, array in arrays.items() if program.takes(buffer)}


def _compile_once(graph: Graph, name: str, backend: Backend) -> Program:
    return backend.program(lower(graph, backend, Lowering(runs_once=True), name), silent)
