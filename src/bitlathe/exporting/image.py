"""A subject compiled into one module: its kernels, the thread pool, and a table of steps and their arguments.

An argument is a *base* plus an offset. The header's code sets the bases for each call, in the order of `Base`, then one
for each region of temporaries, each size, each input, each output and any fault.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import accumulate
from typing import Any

from bitlathe.backends.cpu.templates import build_kernel
from bitlathe.backends.preparation import Preparation
from bitlathe.backends.registry import backend_for
from bitlathe.codegen import machine
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.emit import RUN, TASKS, emit, module_text
from bitlathe.codegen.pipeline import lower_kernel
from bitlathe.exporting.subjects import Subject
from bitlathe.exporting.weights_file import HEADER_BYTES
from bitlathe.formats.codec import Array
from bitlathe.graph.pipeline import Lowering, lower
from bitlathe.graph.plan import Plan
from bitlathe.ir.expr import Buffer, Const, Expr, lift, round_up, static
from bitlathe.ir.fingerprint import Fingerprint
from bitlathe.progress import Progress
from bitlathe.runtime import pool_kernels
from bitlathe.runtime.memory import ALIGNMENT, allocate
from bitlathe.runtime.pool import thread_count
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import host


class Base(IntEnum):
    ZERO = 0
    WEIGHTS = 1
    STATE = 2


@dataclass(frozen=True, slots=True)
class Image:
    code: bytes
    symbol: str  # Its only one. It holds the digest, so that another export's header does not link.
    digest: str  # Of the code and of where it expects each constant.
    constants: list[Array]
    steps: int
    arguments: int
    regions: list[Expr]  # The bytes of each.
    weight_bytes: int
    state_bytes: int
    scratch_bytes: int


def build_image(subject: Subject, name: str, cpu: Cpu, progress: Progress) -> Image:
    plan, prepared = _lowered(subject, name, cpu)
    plan = _without_loops(plan)
    steps = [step for wave in plan.waves for step in wave]
    used = dict.fromkeys(parameter for step in steps for parameter in step.parameters)
    constants = {
        buffer: values for buffer, values in {**subject.stored(plan.weights), **prepared}.items() if buffer in used
    }

    weights, weight_bytes = _laid_out({buffer: values.nbytes for buffer, values in constants.items()}, HEADER_BYTES)
    state, state_bytes = _laid_out(
        {buffer: evaluate(buffer.nbytes, subject.fixed_sizes) for buffer in subject.state}, 0
    )
    places: dict[Buffer | Expr, tuple[int, int]] = {size: (Base.ZERO, n) for size, n in subject.fixed_sizes.items()}
    places |= {buffer: (Base.WEIGHTS, offset) for buffer, offset in weights.items()}
    places |= {buffer: (Base.STATE, offset) for buffer, offset in state.items()}
    places |= {buffer: (base, 0) for base, region in enumerate(plan.regions, len(Base)) for buffer in region}
    callers: list[Buffer | Expr] = [*subject.sizes, *subject.inputs.values(), *subject.outputs.values()]
    callers += [subject.fault] if subject.fault else []
    places |= {parameter: (base, 0) for base, parameter in enumerate(callers, len(Base) + len(plan.regions))}
    places |= {number: (Base.ZERO, static(number)) for number in used if isinstance(number, Const)}
    arguments = [places[parameter] for step in steps for parameter in step.parameters]

    parts, scratch_bytes = _kernels(plan, cpu, progress)
    table = _table(plan, arguments)
    digest = hashlib.sha256(module_text([*parts, table, str(weight_bytes)], cpu).encode()).hexdigest()[:16]
    symbol = f"{name}_image_{digest}"
    progress("Writing", 0, 0)
    code = machine.object_code(module_text([*parts, f"@{symbol} = constant {table}"], cpu), cpu)
    regions = [region[0].nbytes for region in plan.regions]
    return Image(
        code, symbol, digest, [*constants.values()], len(steps), len(arguments),
        regions, weight_bytes, state_bytes, scratch_bytes,
    )  # fmt: skip


def _lowered(subject: Subject, name: str, cpu: Cpu) -> tuple[Plan, dict[Buffer, Array]]:
    """The plan, and the constants that its early stage makes. That stage runs here, whatever the target."""
    plan = lower(
        subject.graph,
        backend_for(cpu),
        Lowering(subject.foldable, folds_scales=subject.folds_scales, is_network=subject.is_network),
        name,
    )
    early = Preparation(plan, backend_for(host()))
    prepared = {buffer: allocate(buffer.extents, buffer.dtype.numpy) for buffer in early.results}
    is_finite = early.fill({**subject.foldable, **prepared}, thread_count(None))
    return (plan, prepared) if is_finite else _lowered(replace(subject, folds_scales=False), name, cpu)


def _without_loops(plan: Plan) -> Plan:
    """The plan with its loops unrolled. Only modules have loops, and their shapes are fixed."""

    def at(step: Fingerprint, values: Mapping[Any, Any]) -> Fingerprint:
        return replace(step, parameters=tuple(values.get(each, each) for each in step.parameters))

    waves = list(plan.waves)
    for repeat in reversed(plan.repeats):
        own, numbers = slice(repeat.waves.start, repeat.waves.stop), map(lift, range(static(repeat.count)))
        waves[own] = [[at(step, {repeat.step: number}) for step in wave] for number in numbers for wave in waves[own]]
    return replace(plan, waves=waves, repeats=())


def _laid_out(sizes: Mapping[Buffer, int], start: int) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and where the last ends."""
    *offsets, end = accumulate((round_up(size, ALIGNMENT) for size in sizes.values()), initial=start)
    return dict(zip(sizes, offsets, strict=True)), end


def _kernels(plan: Plan, cpu: Cpu, progress: Progress) -> tuple[list[str], int]:
    pool = {"driver": partial(pool_kernels.driver, cpu.machine), "worker": partial(pool_kernels.worker, cpu.machine)}
    builders = pool | {digest: partial(build_kernel, *group, cpu) for digest, group in plan.groups.items()}
    parts, scratch_bytes = list[str](), ALIGNMENT
    for done, (key, build) in enumerate(builders.items()):
        progress("Compiling", done, len(builders))
        kernel = build()
        emitted = emit(lower_kernel(kernel, cpu, Dump(f"{kernel.name}-{key[:8]}")), cpu, _prefix(key))
        parts += emitted.parts
        scratch_bytes = max(scratch_bytes, round_up(emitted.scratch_bytes, ALIGNMENT))
    return parts, scratch_bytes


def _prefix(key: str) -> str:
    return f"kernel.{key[:16]}."


def _table(plan: Plan, arguments: list[tuple[int, int]]) -> str:
    """A typed LLVM constant, which the header declares as a struct."""

    def words(values: Iterable[str]) -> tuple[str, str]:
        listed = list(values)
        return f"[{len(listed)} x i64]", f"[{', '.join(f'i64 {value}' for value in listed)}]"

    def address(key: str, entry: str) -> str:
        return f"ptrtoint (ptr @{_prefix(key)}{entry} to i64)"

    rows, first = list[str](), 0
    for wave in plan.waves:
        for step in wave:  # In the order of `pool_kernels.TableColumn`.
            rows += [address(step.digest, RUN), address(step.digest, TASKS), str(first), str(int(step is wave[-1]))]
            first += len(step.parameters)
    fields = [
        *(("ptr", f"@{_prefix(key)}{RUN}") for key in ("driver", "worker")),
        words(rows),
        words(str(int(word)) for pair in arguments for word in pair),
    ]
    return f"{{{', '.join(type for type, _ in fields)}}} {{{', '.join(' '.join(field) for field in fields)}}}"
