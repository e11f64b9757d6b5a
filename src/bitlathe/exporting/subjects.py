"""What can be exported: a Python function, an index expression, or one step of a language model."""

import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np

from bitlathe.checkpoints.locate import locate
from bitlathe.decode.decoder import Decoder
from bitlathe.errors import BitlatheError, KernelError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.frontends.arrays import NATIVE_TYPES, as_numpy
from bitlathe.frontends.expressions.graph import expression_graph
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.frontends.trace import Trace, constant_arrays
from bitlathe.frontends.traced import Traced
from bitlathe.frontends.weight import Weight
from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Buffer, Expr, Size, lift, minimum, select, static
from bitlathe.ir.types import boolean, f32, i64
from bitlathe.llm.models import build_network, read_architecture
from bitlathe.llm.precision import Precision
from bitlathe.llm.rope import turns
from bitlathe.llm.weights import load_weights
from bitlathe.progress import Progress
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.cpu import Cpu


@dataclass(frozen=True, slots=True)
class Subject:
    """A graph, and where each of its parameters comes from when C calls it."""

    name: str  # For the files, if only a folder is given.
    graph: Graph
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    stored: Callable[[Mapping[Buffer, Decoder]], Mapping[Buffer, Array]]  # Every constant, given the weights' packing.
    foldable: Mapping[Buffer, Array] = field(default_factory=dict)  # The constants that may be folded and packed.
    folds_scales: bool = False  # A module's are folded into its weights, as when it is frozen.
    is_network: bool = False
    description: str = "Computes the outputs from the inputs."
    sizes: Sequence[Size] = ()  # The caller's. None is negative, or beyond 32 bits.
    conditions: Sequence[Expr] = ()  # On those sizes.
    limits: Mapping[Buffer, int] = field(default_factory=dict)  # Inputs that hold indices, and what those stay below.
    fixed_sizes: Mapping[Expr, int] = field(default_factory=dict)
    state: Sequence[Buffer] = ()  # Starts as zeros, and lasts from call to call.
    fault: Buffer | None = None  # A truth value that the graph writes: an index was out of range, or a divisor zero.


def of_function(function: Callable[..., Any], examples: Any) -> Subject:
    if not callable(function):
        raise BitlatheError(
            f"a {type(function).__name__} is no function to export. For a language model, use `bitlathe export`."
        )
    trace, inputs, arguments = Trace(), {}, list[Weight | Traced]()
    given = examples if isinstance(examples, tuple | list) else (examples,)
    for example, name in zip(given, parameter_names(function, len(given)), strict=False):
        if isinstance(example, Weight):
            arguments.append(example)
            continue
        values = as_numpy(example, f"the example for {name}")
        if values.dtype.kind in "iub":
            raise BitlatheError(f"the example for {name} holds {values.dtype}. Pass an array of floats.")
        inputs[name] = array(name, NATIVE_TYPES.get(values.dtype.name, f32), *values.shape)
        arguments.append(Traced(trace, inputs[name]))

    with trace.active():
        returned = function(*arguments)
    for check in trace.checks:
        reason = f"{check.text} is not proved to be in bounds, and an export cannot report that. Clamp its indices."
        raise KernelError(reason, check.source)
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if not results or not all(isinstance(result, Traced) and result.dtype != bool for result in results):
        raise BitlatheError(
            f"the function returned {returned!r:.60}. Return an array of floats that it computed from its inputs, "
            "or a tuple of them."
        )
    # A copy gives each result memory of its own, and fuses into whatever computes it.
    copies = (nn.elementwise(trace.graph, "result", lambda value: value, trace.buffer(result)) for result in results)
    outputs = {f"result{number}": trace.graph.output(copy) for number, copy in enumerate(copies)}
    own_name = getattr(function, "__name__", "").strip("<>").replace("lambda", "")
    return Subject(own_name or "function", trace.graph, inputs, outputs, trace.constants, trace.captured_arrays)


def parameter_names(function: Callable[..., Any], examples: int) -> Iterator[str]:
    try:
        signature = inspect.signature(function)
        signature.bind(*range(examples))
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # Some built-in functions have no signature.
        names = []
    except TypeError as error:
        raise BitlatheError(
            f"the function cannot take {examples} examples ({error}). Give one for each input."
        ) from None
    return chain(names, (f"input{number}" for number in count(len(names))))


def of_expression(
    text: str, sizes: Mapping[str, int], formats: Mapping[str, str | Format], values: Mapping[str, Array]
) -> Subject:
    """The arrays that have `values` are constants."""
    program = Statements.parse(text, sizes, formats)
    graph, buffers = expression_graph(program)
    written = {statement.output.array for statement in program.statements}
    read = {name: buffer for name, buffer in buffers.items() if name not in written}
    constants: dict[Buffer, Array | Weight] = {}
    for name, given in values.items():
        if name not in read:
            raise BitlatheError(f"there are values for {name:.40}, but the inputs are {', '.join(read)}. Name one.")
        buffer, given = read[name], as_numpy(given, name)
        if given.shape != buffer.extents:
            raise ShapeError(f"the values of {name} have shape {given.shape}, not {buffer.extents}. Check the sizes.")
        constants[buffer] = Weight(given, buffer.format) if buffer.format else given.astype(buffer.dtype.numpy, "C")
    inputs = {name: buffer for name, buffer in read.items() if name not in values}
    if packed := [name for name, buffer in inputs.items() if buffer.format]:
        raise BitlatheError(
            f"{packed[0]} is quantised, so it is packed into the weights file. Give --values {packed[0]}=FILE.npy."
        )
    outputs = {name: buffers[name] for name in program.results}
    arrays = {buffer: value for buffer, value in constants.items() if not isinstance(value, Weight)}
    return Subject("kernel", graph, inputs, outputs, partial(constant_arrays, constants), arrays)


def of_model(
    model: str | os.PathLike[str], context: int | None, precision: Precision, cpu: Cpu, progress: Progress
) -> Subject:
    """One sequence, whose position p is in slot p of the cache."""
    checkpoint = locate(model, read_architecture, progress)
    architecture = read_architecture(checkpoint)
    if context is not None and not 0 < context <= architecture.geometry.context:
        raise BitlatheError(f"context={context} does not suit this model. Use 1 to {architecture.geometry.context}.")
    net, logits = build_network(architecture, checkpoint.tensors, precision, cpu, context)
    geometry, caches, position, (tokens,) = net.geometry, net.caches, Size("position"), net.tokens.shape
    assert isinstance(tokens, Size)
    pages = math.ceil(geometry.context / net.page_size)
    # Earlier tokens cannot be computed again, so the context decides between LongRoPE's two sets of frequencies.
    first = geometry.short_context if geometry.context > geometry.short_context else 0

    derived: dict[Buffer, Callable[[Expr], Expr]] = {
        net.positions: lambda i: first + position + i,
        net.picks: lambda i: tokens - 1,
        caches.starts: lambda i: i * tokens,
        **{starts: lambda i: i for starts in [caches.picked_starts] if starts},
        caches.lengths: lambda i: position + tokens,
        **{paging.slots: lambda i: position + i for paging in caches.pagings},
    }
    k = Builder()  # As one kernel of given loops, which leaves the model's own kernels as they run in Python.
    state, fault, order = caches.buffers, None, "Earlier positions hold what earlier calls put there."
    if caches.recurrent.buffers:  # Its first slot is zero, and its second has the state after `end` tokens.
        derived |= {
            caches.recurrent.sources: lambda _: minimum(position, 1),
            caches.recurrent.targets: lambda _: lift(1),
        }
        fault, end = array("fault", boolean), array("end", i64)
        k.store(fault[()], (position > 0) & position.differs(end[()]))
        k.store(end[()], select(fault[()], 0, position + tokens))
        state.append(end)
        order = "The model is recurrent, so `position` must be 0 or where the last call ended. After any other, use 0."
    for buffer, element in derived.items():
        for i in k.serial(buffer.shape[0]):
            k.store(buffer[i], element(i))
    net.graph.operations.insert(0, KernelCall("positions", k.block()))
    net.graph.temporaries.update(derived)

    def constants(decoders: Mapping[Buffer, Decoder]) -> Mapping[Buffer, Array]:
        angles = turns(geometry.ropes, range(net.turns.extents[0]))
        tables = {paging.batch.block_table: np.arange(pages) for paging in caches.pagings}
        return load_weights(net, decoders, thread_count(None), progress) | {net.turns: angles} | tables

    return Subject(
        "model",
        net.graph,
        {"ids": net.tokens},
        {"logits": net.graph.output(logits)},
        constants,
        description=(
            "Puts some tokens at the positions from `position`, and gives the logits that follow the last of them. "
            f"{order} The context is {geometry.context} positions."
        ),
        sizes=(position, tokens),
        conditions=(tokens > 0, position + tokens <= geometry.context),
        limits={net.tokens: static(logits.shape[1])},
        fixed_sizes={
            net.picks.shape[0]: 1,
            caches.lengths.shape[0]: 1,
            caches.table_width: pages,
            caches.states: 2,
            **{paging.pages: pages for paging in caches.pagings},
        },
        state=state,
        fault=fault,
    )
