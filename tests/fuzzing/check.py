"""Compile a case, run it, and compare all that it wrote with the oracle."""

from contextlib import nullcontext
from functools import partial
from itertools import product

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.formats.format import F32
from bitlathe.graph.pipeline import Lowering
from bitlathe.quantisers.packer import pack
from bitlathe.runtime.sizes import shape_of
from tests.fuzzing.formats import as_multiplied, random_weight
from tests.fuzzing.gradients import derivation_error
from tests.fuzzing.guards import Guards, guarding
from tests.fuzzing.oracle import Bounded, expected, rounded

_DRAWS = 10  # One value that is nearly halfway between two codes can blunt a bound, so other inputs are tried.


class WrongResult(AssertionError):
    pass


def check(case):
    """It returns whether the bounds were sharp enough to show a small error, at each of the case's sizes."""
    guards, numbers = Guards(at_end=case.guard != "start"), np.random.default_rng(case.seed)
    weights = {b: random_weight(b.format, b.extents, numbers) for b in case.inputs if b.format}
    readings = {b: as_multiplied(codes, case.inputs[b], case.on_gpu) for b, codes in weights.items()}
    exact_weights = {b: each[-1] for b, each in readings.items()}
    for each in readings.values():
        if case.derived and len(each) == 2:  # The two passes may each read it in their own way.
            each.append(Bounded(each[1].values, each[1].errors + np.abs(each[1].values - each[0].values)))
    outputs = {b for op in case.graph.operations for b in op.writes} - {*case.graph.temporaries, *case.inputs}

    def is_sharp(sizes, has_specials=False):
        arrays = {b: guards.copy(case.array_for(b, sizes, numbers, has_specials)) for b in case.inputs if not b.format}
        given = {b: Bounded.exact(array) for b, array in arrays.items()}
        if case.derived and (error := derivation_error(case, given | exact_weights, sizes, numbers)) > 1e-4:
            raise WrongResult(f"the gradient is {error:.2g} from central differences")
        arrays |= {b: guards.empty(shape_of(b, sizes), b.dtype.numpy) for b in outputs}
        call(arrays, sizes)
        wanted = _matching(_expectations(case, given, readings, sizes), arrays, sizes)
        return all(wanted[buffer].is_sharp for buffer in outputs)

    with guarding(guards) if case.guard else nullcontext():
        call = _compiled(case, weights, guards)
        sharp = [any(is_sharp(sizes) for _ in range(_DRAWS)) for sizes in case.calls]
        for sizes in case.calls * case.has_specials:
            is_sharp(sizes, has_specials=True)
    return all(sharp)


def _expectations(case, given, readings, sizes):
    """One for each set of choices that is the compiler's: how to read a weight, and how a layer rounds its input."""
    activations = case.formats[1]
    layers = case.layers if activations != F32 else {}
    ways = (
        [partial(_by_channels, activations, *how), _as_it_is, partial(_by_windows, activations, *how)]
        for how in layers.values()
    )
    for weights, roundings in product(product(*readings.values()), product(*ways)):
        known = given | dict(zip(readings, weights, strict=True))
        yield expected(case.definitions, known, sizes, case.seen_by | dict(zip(layers, roundings, strict=True)))


def _matching(expectations, arrays, sizes):
    first = None
    for wanted in expectations:
        try:
            for buffer, array in arrays.items():
                _compare(buffer, array, wanted[buffer], sizes)
            return wanted
        except WrongResult as error:
            first = first or error
    raise first


def _as_it_is(x):
    return x


def _by_windows(format, axis, groups, x):
    """With one channel, a window's taps may share a scale. It is at most the whole image's."""
    has_one = axis != -1 and x.values.shape[axis] == groups and format.is_scaled
    return Bounded(x.values, x.errors + has_one * np.nan_to_num(np.abs(x.values) + x.errors).max(initial=0) / 253)


def _by_channels(format, axis, groups, x):
    parts = [np.moveaxis(part, axis, -1) for part in (x.values.astype(np.float32), x.errors)]
    if not x.values.size:
        return x
    rows = rounded(Bounded(*(part.reshape(-1, part.shape[-1] // groups) for part in parts)), format)
    return Bounded(*(np.moveaxis(part.reshape(parts[0].shape), -1, axis) for part in (rows.values, rows.errors)))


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
