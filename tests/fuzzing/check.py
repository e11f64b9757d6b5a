"""Compile a case, run it, and compare all that it wrote with the oracle."""

from contextlib import nullcontext

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.graph.pipeline import Lowering
from bitlathe.quantisers.packer import pack
from bitlathe.runtime.sizes import shape_of
from tests.fuzzing.formats import as_multiplied, random_weight
from tests.fuzzing.guards import Guards, guarding
from tests.fuzzing.oracle import Bounded, expected


class WrongResult(AssertionError):
    pass


def check(case):
    """It returns whether the bounds were sharp enough to show a small error."""
    guards, numbers = Guards(at_end=case.guard != "start"), np.random.default_rng(case.seed)
    weights = {b: random_weight(b.format, b.extents, numbers) for b in case.inputs if b.format}
    given = {b: as_multiplied(codes, case.inputs[b].multiplies, case.on_gpu) for b, codes in weights.items()}
    outputs = [op.output for op in case.graph.operations if op.output not in {*case.graph.temporaries, *case.inputs}]
    coarse = {buffer: activations for buffer, (_, activations) in case.coarse.items()}
    is_sharp = True
    with guarding(guards) if case.guard else nullcontext():
        call = _compiled(case, weights, guards)
        for sizes in case.calls:
            arrays = {b: guards.copy(case.array_for(b, sizes, numbers)) for b in case.inputs if not b.format}
            given |= {b: _as_given(array, case.coarse.get(b, (0,))[0]) for b, array in arrays.items()}
            wanted = expected(case.definitions, given, sizes, coarse)
            arrays |= {b: guards.empty(shape_of(b, sizes), b.dtype.numpy) for b in outputs}
            call(arrays, sizes)
            for buffer, array in arrays.items():
                _compare(buffer, array, wanted[buffer], sizes)
            is_sharp &= all(wanted[buffer].is_sharp for buffer in outputs)
    return is_sharp


def _as_given(array, step):
    given = Bounded.exact(array)
    if step:
        given.errors += step * np.abs(array.astype(float)).max(initial=0) + 2**-24
    return given


def _compiled(case, weights, guards):
    def planes_for(decoders):
        planes = {}
        for weight, decoder in decoders.items():
            own = tuple(guards.zeros(plane.extents, plane.dtype.numpy) for plane in decoder.planes)
            pack(own, weights[weight], decoder.packing)
            planes |= dict(zip(decoder.planes, own, strict=True))
        return planes

    if not case.is_staged:
        compiled = compile_graph(case.graph, "fuzz", case.target)
        planes = planes_for(compiled.weights)
        return lambda arrays, sizes: compiled.program(arrays | planes, case.threads, sizes=sizes)

    constants = {buffer for buffer, how in case.inputs.items() if how.is_constant and not buffer.format}
    staged = compile_graph(case.graph, "fuzz", case.target, Lowering(constants, (), *case.formats))
    planes = planes_for(staged.weights)

    def call(arrays, sizes):
        staged.prepare({buffer: arrays[buffer] for buffer in constants} | planes, case.threads)
        staged({b: array for b, array in arrays.items() if b not in constants}, case.threads, sizes=sizes)

    return call


def _compare(buffer, found, wanted, sizes):
    is_wrong = wanted.wrong(found)
    if found.dtype == bool:
        is_wrong |= found.view(np.uint8) > 1
    if is_wrong.any():
        at = tuple(np.argwhere(is_wrong)[0].tolist())
        raise WrongResult(
            f"{is_wrong.sum()} of {found.size} elements of {buffer.name}{list(found.shape)} are wrong. That at {at} is "
            f"{found[at]}, not {wanted.values[at]} within {wanted.errors[at]:.3g}. "
            + " ".join(f"{size.name}={value}" for size, value in sizes.items())
        )
