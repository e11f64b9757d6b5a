"""A graph in two stages: what depends on its constants alone, and the rest."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from bitlathe.backends.cpu.passes.any_sizes import for_any_sizes
from bitlathe.backends.cpu.passes.unfrozen import choose_layouts_around
from bitlathe.backends.cpu.program import Program
from bitlathe.backends.gpu.program import GpuProgram
from bitlathe.backends.shared_constants import Derivation, Origin, Shared, claim, derivation_of, producers_of
from bitlathe.codegen.dump import Dump
from bitlathe.decode.decoder import Decoder
from bitlathe.decode.packing import pack
from bitlathe.formats.codec import Array
from bitlathe.formats.encoder import encode
from bitlathe.formats.format import Format
from bitlathe.graph.fusion.groups import form_groups
from bitlathe.graph.graph import Graph, reads
from bitlathe.graph.ops.quantized_convolution import with_exact_pixels
from bitlathe.graph.passes.constants import Stages, fold_constants, is_static
from bitlathe.graph.passes.cse import eliminate_common_subexpressions
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.graph.passes.fold_scales import fold_scales
from bitlathe.graph.passes.halos import share_halos
from bitlathe.graph.passes.inline import inline
from bitlathe.graph.passes.pack_weights import pack_weights, packing_kernel
from bitlathe.graph.pipeline import compile_groups, fuse, group_fused
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.runtime.device import DeviceArray, Stream
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.sizes import NO_SIZES
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

Arrays: TypeAlias = Mapping[Buffer, Array | DeviceArray]


@dataclass(frozen=True, slots=True)
class _Quantized:
    program: Program | GpuProgram  # Gives the weight's values, as a matrix.
    source: Compute
    matrix: Buffer
    decoder: Decoder

    def fill(self, constants: Arrays, threads: int, stream: Stream) -> None:
        """Quantise the weight into its planes, which are among the `constants`."""
        values, packing = np.zeros(self.matrix.extents, np.float32), self.decoder.packing
        _run(self.program, {**_taken(self.program, constants), self.matrix: values}, threads, stream)
        places = [constants[plane] for plane in self.decoder.planes]
        planes = tuple(each if isinstance(each, np.ndarray) else allocate(each.shape, each.dtype) for each in places)
        for start, stop in packing.pieces():
            pack(planes, encode(values[start:stop], packing.format, name=self.matrix.name), packing, start)
        if isinstance(self.program, GpuProgram):
            with self.program.device.current(stream):
                for plane, place in zip(planes, places, strict=True):
                    assert isinstance(place, DeviceArray)
                    self.program.device.upload(plane, stream, place.owner)
                self.program.device.wait(stream)  # Any stream may use them next.


@dataclass(frozen=True, slots=True)
class Preparation:
    """The early stage, compiled."""

    program: Program | GpuProgram
    held: list[Buffer]  # What it writes.
    quantized: list[_Quantized]
    biases: list[Buffer]  # Of the held buffers, those that `fold_scales` made.
    derivations: dict[Buffer, Derivation]  # Of the held buffers, and of the quantised weights' planes.

    def fill(self, constants: Arrays, threads: int, stream: Stream = 0) -> None:
        """With an array for each held buffer too."""
        _run(self.program, _taken(self.program, constants), threads, stream)


class Staged:
    def __init__(
        self,
        early: Preparation,
        late: Program | GpuProgram,
        decoders: Mapping[Buffer, Decoder],
        unfolded: Callable[[], "Staged"],
    ) -> None:
        """The `decoders` are of the graph's own weights, whose planes count as constants."""
        self._early, self._late, self.decoders, self._unfolded = early, late, decoders, unfolded
        self._results: Mapping[Buffer, Shared] = {}
        self._unbound: Arrays = {}
        self._token = object()

    def fork(self) -> "Staged":
        """The same code, for another set of constants."""
        return Staged(self._early, self._late.fork(), self.decoders, self._unfolded)

    def prepare(
        self, arrays: Arrays, threads: int = 1, stream: Stream = 0, origins: Mapping[Buffer, Origin] | None = None
    ) -> None:
        """Take an array for each constant, for all later calls. Those may go on reading some of them.

        What is prepared from constants whose `origins` are given is shared with every graph that prepares the same.
        """
        origins = origins or {buffer: Origin((self._token, buffer), object()) for buffer in arrays}
        self._results = results = claim(self._late, self._early.derivations, origins)
        given = {buffer: array for buffer, array in arrays.items() if is_static(buffer)}
        self._unbound = {buffer: array for buffer, array in arrays.items() if buffer not in given}
        constants = given | {buffer: shared.array for buffer, shared in results.items()}
        self._early.fill(constants, threads, stream)
        if not all(_is_finite(constants[bias], self._late, stream) for bias in self._early.biases):
            other = self._unfolded()  # An infinite scale inside a sum would make NaN of an infinite result.
            self._early, self._late = other._early, other._late.fork()
            self.prepare(arrays, threads, stream, origins)
            return
        for weight in self._early.quantized:
            codes = weight.decoder.planes[0]
            versions = [origins[source].version for source in self._early.derivations[codes].sources]
            if results[codes].versions != versions:
                weight.fill(constants, threads, stream)
                results[codes].versions = versions
        self._late.bind(_taken(self._late, given))  # type: ignore[arg-type]

    def __call__(self, arrays: Arrays, threads: int, stream: Stream = 0, sizes: Mapping[Expr, int] = NO_SIZES) -> None:
        """Run with an array for every other input and output. `sizes` has any that no array's shape gives."""
        _run(self._late, {**self._unbound, **arrays}, threads, stream, sizes)

    def run_at(self, addresses: Mapping[Buffer, int], threads: int, sizes: Mapping[Expr, int]) -> None:
        """On a CPU, with constants of fixed shapes: see `Program.run_at`."""
        assert isinstance(self._late, Program) and not self._unbound
        self._late.run_at(addresses, threads, sizes)


def stage(
    graph: Graph,
    constants: Collection[Buffer],
    dump: Dump,
    target: Cpu | Gpu,
    weights: Format | None = None,
    activations: Format | None = None,
    folds_scales: bool = True,
    unfrozen: Collection[Buffer] = (),
) -> Stages:
    """The late graph is then ready to form groups. The `unfrozen` inputs are weights that may change at any time."""
    graph = with_exact_pixels(graph) if isinstance(target, Gpu) else graph
    stages = fold_constants(share_halos(eliminate_common_subexpressions(eliminate_dead_code(graph))), constants)
    stages.late = fuse(stages.late, dump, target)
    if folds_scales:
        fold_scales(stages)
    pack_weights(stages, target, weights, activations)
    if any(buffer.format for buffer in stages.late.temporaries):  # Layers with one input share its conversion.
        stages.late = inline(eliminate_common_subexpressions(stages.late))
    if isinstance(target, Cpu):
        stages.late = choose_layouts_around(stages.late, unfrozen, target)
    dump.write("late.txt", stages.late.__str__)
    return stages


@contextmanager
def _without_collections() -> Iterator[None]:
    """A full collection walks every object of the caller's framework, and the passes make little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compile_staged(
    graph: Graph,
    constants: Collection[Buffer],
    name: str,
    target: Cpu | Gpu,
    weights: Format | None = None,
    activations: Format | None = None,
    unfrozen: Collection[Buffer] = (),
) -> Staged:
    """Linear and convolution layers round their constants to `weights`, and their inputs to `activations`."""

    @_without_collections()
    def compiled(decoders: Mapping[Buffer, Decoder], folds_scales: bool) -> Staged:
        dump = Dump(f"graph-{name}")
        stages = stage(graph, constants, dump, target, weights, activations, folds_scales, unfrozen)
        late = compile_groups(group_fused(stages.late, target, dict(decoders)), dump, target)
        given = {weight: decoder for weight, decoder in late.weights.items() if weight not in stages.weights}
        unfolded = cache(partial(compiled, given, folds_scales=False))
        return Staged(compile_preparation(stages, late.weights, name, target), late.program, given, unfolded)

    return compiled({}, folds_scales=True)


def compile_preparation(
    stages: Stages, decoders: Mapping[Buffer, Decoder], name: str, target: Cpu | Gpu
) -> Preparation:
    """It runs on `target`, and packs as the `decoders` say, which may be another's."""
    early = stages.early
    readers, quantized, planes = list(stages.late.operations), list[_Quantized](), list[Buffer]()
    for weight, decoder in decoders.items():
        if (source := stages.weights.get(weight)) is None:
            continue
        if decoder.packing.format.is_scaled:
            readers.append(source)
            quantized.append(_quantizer(source, decoder, target))
        else:
            early.update(packing_kernel(source, decoder))
            planes += decoder.planes
    held = [*dict.fromkeys(buffer for reader in readers for buffer in reads(reader) if buffer in early.temporaries)]
    early.temporaries.difference_update(held)
    biases = [bias for bias in stages.biases if bias in held]
    producers = producers_of(early)
    derivations = {buffer: derivation_of(producers[buffer], producers, target) for buffer in held + planes}
    for each in quantized:
        for number, plane in enumerate(each.decoder.planes):
            derivations[plane] = derivation_of(each.source, producers, (target, each.decoder.packing, number))
    program = _compile_early(early, f"{name}-constants", target)
    return Preparation(program, held + planes, quantized, biases, derivations)


def has_finite_biases(stages: Stages, constants: Mapping[Buffer, Array], cpu: Cpu) -> bool:
    """For a caller that must know whether scales may be folded before it compiles the late stage."""
    graph = Graph(stages.early.operations, stages.early.temporaries.difference(stages.biases))
    biases = {bias: allocate(bias.extents, bias.dtype.numpy) for bias in stages.biases}
    program = _compile_early(graph, "biases", cpu)
    _run(program, _taken(program, {**constants, **biases}), threads=1, stream=0)
    return all(np.isfinite(bias).all() for bias in biases.values())


def _is_finite(array: Array | DeviceArray, program: Program | GpuProgram, stream: Stream) -> bool:
    if isinstance(array, DeviceArray):
        assert isinstance(program, GpuProgram)
        with program.device.current(stream) as is_captured:
            if is_captured:  # Nothing runs until the caller's graph does, so there is nothing to read.
                return True
            address, array = array.address, np.empty(array.shape, array.dtype)
            program.device.download(address, array, stream)
    return bool(np.isfinite(array).all())


def _quantizer(source: Compute, decoder: Decoder, target: Cpu | Gpu) -> _Quantized:
    """Each has a program of its own, so that only one is ever held in f32."""
    matrix = replace(source.output, format=None)
    graph = Graph([replace(source, place=matrix[source.place.indices])])
    return _Quantized(_compile_early(graph, "weight", target), source, matrix, decoder)


def _compile_early(graph: Graph, name: str, target: Cpu | Gpu) -> Program | GpuProgram:
    """With as few kernels to compile as can be."""
    grouped = form_groups(fuse(graph, dump := Dump(f"graph-{name}"), target), target)
    return compile_groups(for_any_sizes(grouped, target) if isinstance(target, Cpu) else grouped, dump, target).program


def _taken(program: Program | GpuProgram, arrays: Arrays) -> dict[Buffer, Array | DeviceArray]:
    return {buffer: array for buffer, array in arrays.items() if program.takes(buffer)}


def _run(
    program: Program | GpuProgram, arrays: Arrays, threads: int, stream: Stream, sizes: Mapping[Expr, int] = NO_SIZES
) -> None:
    if isinstance(program, GpuProgram):
        program(arrays, threads, stream, sizes)
    else:
        program(arrays, threads, sizes)  # type: ignore[arg-type]
