"""A compiled model with its weights and its KV cache: token ids in, logits out."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.backends.compiled import compile_graph
from bitlathe.decode.packing import Packing
from bitlathe.errors import DeviceMemoryError
from bitlathe.formats.codec import Array
from bitlathe.ir.expr import Buffer, static
from bitlathe.llm.device_output import DeviceOutput
from bitlathe.llm.limits import FEWER_BITS, Limits
from bitlathe.llm.network import Network
from bitlathe.llm.rope import turns
from bitlathe.llm.scheduler import Chunk, Scheduler
from bitlathe.llm.weights import OF_MODEL, load_weights
from bitlathe.progress import Progress
from bitlathe.runtime.memory import allocate
from bitlathe.runtime.pool import shared_pool

Output: TypeAlias = NDArray[np.float32] | DeviceOutput


@dataclass(frozen=True, slots=True)
class _Call:
    sizes: tuple[int, ...]
    inputs: list[Array]
    outputs: list[Output]
    run: Callable[[], None]


def step_inputs(net: Network, chunks: Sequence[Chunk]) -> dict[Buffer, list[int]]:
    """The elements of each of a network's inputs, for one step."""
    tokens, positions, picks = list[int](), list[int](), list[int]()
    for chunk in chunks:
        tokens += chunk.tokens
        first = net.geometry.short_context if chunk.sequence.is_long else 0
        positions += range(first + chunk.start, first + chunk.end)
        picks += range(len(tokens) - chunk.picked, len(tokens))
    # These become addresses.
    assert max(chunk.end for chunk in chunks) <= net.geometry.context
    assert min(tokens) >= 0 and max(tokens) < net.geometry.vocabulary
    return {net.tokens: tokens, net.positions: positions, net.picks: picks} | net.caches.inputs(chunks)


class Runner:
    """Runs a network's steps. On a CPU, the cache's pages are resident only once they are used."""

    def __init__(
        self,
        net: Network,
        outputs: Sequence[Buffer],
        threads: int,
        limits: Limits,
        progress: Progress,
        lender: "Runner | None" = None,
    ) -> None:
        """The first output is the logits. Matrices that a `lender` of the same checkpoint has packed are shared."""
        self.net, self.geometry, self.threads = net, net.geometry, threads
        demands = net.caches.demands()
        limits.blocks([*demands.values()])  # A bad limit is refused before the slow work.
        progress("Compiling", 0, 0)
        shared_pool(threads)  # Now, so that the first step's time is its own.
        self._outputs = [net.graph.output(buffer) for buffer in outputs]
        self.widths = [static(buffer.shape[1]) for buffer in outputs]
        compiled = compile_graph(net.graph, "model", net.target, OF_MODEL, progress)
        self._program = compiled.program

        lent = lender._packed if lender else {}
        own = {weight: each for weight, each in compiled.weights.items() if (weight.name, each.packing) not in lent}
        weights = load_weights(net, own, threads, progress)
        self.weight_bytes = sum(array.nbytes for array in weights.values())
        self._packed: dict[tuple[str, Packing], list[Array]] = {}
        for weight, decoder in compiled.weights.items():
            weights.update(zip(decoder.planes, lent.get((weight.name, decoder.packing), ()), strict=False))
            self._packed[weight.name, decoder.packing] = [weights[plane] for plane in decoder.planes]
        self._turns, self._turns_known = allocate(net.turns.extents, np.float32), 0
        try:
            self._program.bind(weights)
        except DeviceMemoryError as error:
            raise DeviceMemoryError(
                f"the model's weights take {self.weight_bytes:,} bytes, more than the GPU has free. {FEWER_BITS}"
            ) from error
        self._call: _Call | None = None
        device = net.backend.device
        self._on_device = [DeviceOutput(device, width) for width in self.widths] if device else []

        rows = dict.fromkeys((*net.tokens.shape, *net.picks.shape), net.page_size)
        token_bytes = self._program.temporary_bytes(rows) / net.page_size
        self.step_tokens = net.backend.rows_per_call(net.products, token_bytes, self.weight_bytes)

        step_bytes = (limits.step_tokens or self.step_tokens) * (token_bytes + 4 * sum(self.widths))
        free = self._program.free_bytes()
        room = None if free is None else max(int(free - step_bytes - self._turns.nbytes), 0)
        blocks = dict(zip(demands, limits.blocks([*demands.values()], room), strict=True))
        self._program.reserve(net.caches.buffers, sizes=blocks)
        self.pools = net.caches.pools(blocks)
        self.context = min([net.geometry.context, *(pool.longest for pool in self.pools if pool.longest)])

    def scheduler(self, limits: Limits) -> Scheduler:
        step_tokens = limits.step_tokens or self.step_tokens
        return Scheduler(self.pools, step_tokens, limits.sequences, self.geometry.short_context)

    def step(self, chunks: Sequence[Chunk], matrices: Mapping[Buffer, Array] | None = None) -> list[Output]:
        """One native call, given any inputs beyond the tokens. The outputs last until the next step."""
        inputs: dict[Buffer, list[int] | Array] = {**step_inputs(self.net, chunks)}
        self._know_turns(max(inputs[self.net.positions]) + 1)
        call = self._call_for(inputs := inputs | {b: a.reshape(-1) for b, a in (matrices or {}).items()}, len(chunks))
        for flat, values in zip(call.inputs, inputs.values(), strict=True):
            flat[:] = values
        call.run()
        return call.outputs

    def _call_for(self, values: Mapping[Buffer, Sized], sequences: int) -> _Call:
        """Decode steps are alike, so the last one's arrays, which were checked and are resident, usually serve."""
        sizes, net = tuple(map(len, values.values())), self.net
        if self._call and self._call.sizes == sizes:
            return self._call
        rows = {each.shape[0]: len(values[each]) for each in (net.tokens, net.picks)}
        rows[net.caches.lengths.shape[0]] = sequences
        inputs = {buffer: np.empty(len(values[buffer]), buffer.dtype.numpy) for buffer in values}
        shaped = {b: flat.reshape(rows[b.shape[0]], -1) if len(b.shape) == 2 else flat for b, flat in inputs.items()}
        self._call = None  # Its outputs are about to change.
        shapes = {buffer: (rows[buffer.shape[0]], static(buffer.shape[1])) for buffer in self._outputs}
        outputs: list[Output] = [*self._on_device] or [np.empty(shape, np.float32) for shape in shapes.values()]
        arrays = {
            buffer: output.resized(shape[0]) if isinstance(output, DeviceOutput) else output
            for (buffer, shape), output in zip(shapes.items(), outputs, strict=True)
        }
        self._call = _Call(sizes, [*inputs.values()], outputs, self._program.prepared(shaped | arrays, self.threads))
        return self._call

    def _know_turns(self, end: int) -> None:
        if end > self._turns_known:
            known = min(max(2 * end, self.net.page_size), len(self._turns))  # A GPU gets a new copy each time.
            self._turns[self._turns_known : known] = turns(self.geometry.ropes, range(self._turns_known, known))
            self._program.bind({self.net.turns: self._turns})
            self._turns_known = known
