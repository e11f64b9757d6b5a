"""A model's packed weights: mapped from the disk cache, or else read or quantised from the checkpoint."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import accumulate
from typing import Final

import numpy as np

from bitlathe.checkpoints.assemble import as_matrix
from bitlathe.checkpoints.gathered import read_rows
from bitlathe.checkpoints.stored import Stored
from bitlathe.decode.decoder import Decoder
from bitlathe.formats.codec import Array, Encoded, check_codes, decode
from bitlathe.formats.format import Format
from bitlathe.graph.passes.merge_products import MergedWeight
from bitlathe.graph.pipeline import Lowering
from bitlathe.ir.expr import Buffer, round_up
from bitlathe.llm.network import Network
from bitlathe.progress import Progress, side_by_side
from bitlathe.quantisers.encoder import Method, encode
from bitlathe.quantisers.packer import pack
from bitlathe.runtime import cache
from bitlathe.runtime.memory import ALIGNMENT

OF_MODEL: Final = Lowering(merges_weights=True, is_cached=True)  # `load_weights` packs whatever the plan asks for.


def in_format(name: str, stored: Stored, format: Format, method: Method | None) -> Stored:
    """A tensor that is checked as it is read, and quantised unless it has that format already."""

    def read(start: int, stop: int) -> Encoded:
        if format == stored.format:
            return check_codes(stored.read(start, stop), name)
        return encode(stored.values(start, stop, name), format, method, name)

    if format == stored.format:
        return replace(stored, read=read)
    return replace(stored, format=format, read=read, activations=None, input_scale=None, channels=None, unrounded=None)


def wanted_tensors(net: Network) -> dict[str, Stored]:
    """Every tensor that a network reads, in the format in which it does. Vectors stay as they are."""
    return {
        buffer.name: in_format(buffer.name, stored, buffer.format or stored.format, net.precision.method)
        for buffer, stored in (net.matrices | net.vectors).items()
    }


def load_weights(
    net: Network, decoders: Mapping[Buffer, Decoder], threads: int, progress: Progress
) -> dict[Buffer, Array]:
    """An array for every plane, vector and derived constant, all of them views of one cache entry."""
    offsets, size = {}, 0
    for buffer in (*(plane for decoder in decoders.values() for plane in decoder.planes), *net.vectors, *net.derived):
        offsets[buffer] = size
        size += round_up(math.prod(buffer.extents) * buffer.dtype.nbytes, ALIGNMENT)

    def views(content: Array) -> dict[Buffer, Array]:
        return {b: np.ndarray(b.extents, b.dtype.numpy, content, offset) for b, offset in offsets.items()}

    def fill(content: Array) -> None:
        activity = "Quantising" if any(b.format != own.format for b, own in net.matrices.items()) else "Packing"
        side_by_side(
            list(filling_jobs(net, wanted_tensors(net), decoders, views(content))), threads, activity, progress
        )

    tiles = {decoder.packing: repr(decoder.packing.tile) for decoder in decoders.values()}
    contents = (*(tiles[decoder.packing] for decoder in decoders.values()), *(buffer.name for buffer in offsets))
    orders = (sha256(weight.rows.data).hexdigest() for weight in decoders if isinstance(weight, MergedWeight))
    sources = (str(each.source.format) for each in net.rearranged.values())
    key = cache.cache_key("weights", net.tensors.identity, str(net.precision.method), *contents, *orders, *sources)
    progress("Loading weights", 0, 0)
    content = cache.load(key)
    return views(cache.save(key, size, fill) if content is None else content)


def filling_jobs(
    net: Network, tensors: Mapping[str, Stored], decoders: Mapping[Buffer, Decoder], arrays: Mapping[Buffer, Array]
) -> Iterator[Callable[[], None]]:
    """What writes the `tensors` into the `arrays`, which are the decoders' planes and any vectors and constants."""

    def copy_vector(vector: Buffer) -> None:
        stored = tensors[vector.name]
        arrays[vector][:] = decode(stored.read(0, as_matrix(stored.shape)[0])).T.reshape(vector.extents)

    def derive(constant: Buffer) -> None:
        with np.errstate(invalid="ignore", over="ignore"):  # A damaged weight is reported when it is packed.
            arrays[constant][:] = net.derived[constant]()

    def pack_rows(decoder: Decoder, first: int, read: Callable[[], Encoded]) -> None:
        pack(tuple(arrays[plane] for plane in decoder.planes), read(), decoder.packing, first)

    def matrices_in(weight: Buffer) -> dict[int, Stored]:
        """The checkpoint's matrices that a weight consists of, each by its first row."""
        if isinstance(weight, MergedWeight):
            starts = accumulate((part.extents[0] for part in weight.parts), initial=0)
            inner = zip(starts, map(matrices_in, weight.parts), strict=False)
            return {start + first: matrix for start, own in inner for first, matrix in own.items()}
        members = net.stacks[weight].members if weight in net.stacks else (weight,)
        return {at * weight.extents[0] // len(members): tensors[each.name] for at, each in enumerate(members)}

    def rearranged(weight: Buffer, format: Format) -> Encoded:
        source = tensors[name := net.rearranged[weight].source.name]
        values = source.values(0, source.shape[0], name)
        matrices = net.rearranged[weight].arrange(values[:, np.argsort(source.order())] if source.order else values)
        spaced = np.zeros((len(matrices), weight.extents[0] // len(matrices), weight.extents[1]), np.float32)
        spaced[:, : matrices.shape[1]] = matrices
        return encode(spaced.reshape(weight.extents), format, name=name)

    yield from (partial(copy_vector, vector) for vector in net.vectors if vector in arrays)
    yield from (partial(derive, constant) for constant in net.derived if constant in arrays)
    for weight, decoder in decoders.items():
        if weight in net.rearranged:
            yield partial(pack_rows, decoder, 0, partial(rearranged, weight, decoder.packing.format))
            continue
        matrices = matrices_in(weight)
        if isinstance(weight, MergedWeight):
            # Rows that share a scale are read together, so a smaller piece would read them again and again.
            least = len(weight.parts) * max(matrix.rows_together for matrix in matrices.values())
            for start, stop in decoder.packing.pieces(least=least):
                yield partial(pack_rows, decoder, start, partial(read_rows, matrices, weight.rows[start:stop]))
            continue
        for first, matrix in matrices.items():
            for start, stop in decoder.packing.pieces(matrix.shape[0]):
                yield partial(pack_rows, decoder, first + start, partial(matrix.read, start, stop))
