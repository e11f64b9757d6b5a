"""The thread pool and the loop over a program's steps, written in the kernel IR.

Steps that do not depend on each other form a *wave*. Its tasks are dealt to the threads as contiguous ranges, so each
reads memory in order. A thread takes tasks from the front of its own range, then from the back of the others'. The
caller works too, and waits for tasks, not for threads: a worker that is asleep or descheduled holds nothing up.

A range is one word, claimed by compare-and-swap. A thread reads the wave's description only after it has claimed a
task, and the wave cannot end before that task does, so a latecomer can never mix two waves.

Beside a library that has OpenMP's threads, two sets of workers would each spin on the cores that the other needs. So
there a wave is instead a parallel region, whose members take tasks in the same way.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Final

from bitlathe.ir.builder import Builder, array
from bitlathe.ir.effects import effect
from bitlathe.ir.expr import Address, Expr, Intrinsic, Load, Op, Size, lift, maximum, select
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import i64
from bitlathe.targets.cpu import Cpu

ROW_WORDS: Final = 16  # Each row of the state has cache lines of its own, and room for any system's mutex.
WAVE_STEPS: Final = 4
_SPINS: Final = 4096  # About 100 microseconds: longer than the serial work between two waves.
_END_MASK: Final = (1 << 32) - 1


class Row(IntEnum):
    MUTEX = 0
    CONDITION = 1
    SLEEPERS = 2
    STOP = 3
    UNFINISHED = 4
    WAVE = 5  # The fields of each step; then the scratch and its stride.
    RANGES = 6  # One row per thread: its first task in the high half of a word, and its end in the low half.


class TableColumn(IntEnum):
    """The columns of a program's table."""

    RUN = 0
    TASKS = 1
    ARGUMENTS = 2
    ENDS_WAVE = 3


class _Field(IntEnum):
    """What the wave's row holds for each of its steps."""

    RUN = 0
    ARGUMENTS = 1
    END = 2  # Of its tasks, which are numbered through the whole wave.


_SCRATCH, _SCRATCH_STRIDE = ROW_WORDS - 2, ROW_WORDS - 1

THREADS, WORKER, STEP_COUNT, SCRATCH, SCRATCH_STRIDE = map(Size, ("threads", "worker", "steps", "scratch", "stride"))
PARALLEL, THREAD_NUMBER, MEMBER, MEMBER_ARGUMENTS = map(Size, ("parallel", "number", "member", "arguments"))
STATE: Final = array("state", i64, THREADS + int(Row.RANGES), ROW_WORDS)
TABLE: Final = array("table", i64, STEP_COUNT, len(TableColumn))


def _libc(name: str, pointers: int) -> Intrinsic:
    arguments = ", ".join(f"ptr {{out}}.{n}" for n in range(pointers))
    llvm = f"{{out}}.status = call i32 @{name}({arguments})\n{{out}} = sext i32 {{out}}.status to i64"
    return effect(name, pointers, tuple(range(pointers)), llvm, f"declare i32 @{name}({', '.join(['ptr'] * pointers)})")


_load = effect("atomic_load", 1, (0,), "{out} = load atomic i64, ptr {out}.0 seq_cst, align 8")
_exchange = effect("atomic_exchange", 2, (0,), "{out} = atomicrmw xchg ptr {out}.0, i64 {1} seq_cst")
_add = effect("atomic_add", 2, (0,), "{out} = atomicrmw add ptr {out}.0, i64 {1} seq_cst")
_compare_and_swap = effect(
    "compare_and_swap",
    3,
    (0,),
    "{out}.pair = cmpxchg ptr {out}.0, i64 {1}, i64 {2} seq_cst seq_cst\n"
    "{out} = extractvalue {{i64, i1}} {out}.pair, 0",
)
_call_tasks = effect("call_tasks", 2, (0, 1), "{out} = call i64 {out}.0(ptr {out}.1)")
_call_run = effect("call_run", 4, (0, 1, 3), "call void {out}.0(ptr {out}.1, i64 {2}, ptr {out}.3)")
_call_thread_number = effect("thread_number", 1, (0,), "{out}.n = call i32 {out}.0()\n{out} = zext i32 {out}.n to i64")
_call_parallel = effect(
    "parallel",
    4,
    (0, 1, 2),
    "{out}.n = trunc i64 {3} to i32\ncall void {out}.0(ptr {out}.1, ptr {out}.2, i32 {out}.n, i32 0)",
)
_lock, _unlock = _libc("pthread_mutex_lock", 1), _libc("pthread_mutex_unlock", 1)
_wait, _wake_all = _libc("pthread_cond_wait", 2), _libc("pthread_cond_broadcast", 1)
_yield = _libc("sched_yield", 0)


def _word(row: int | Expr) -> Expr:
    return Address(STATE[row, 0])


def _range(thread: Expr) -> Expr:
    return _word(thread + int(Row.RANGES))


def _has_tasks(range_: Expr) -> Expr:
    return range_ >> 32 < (range_ & _END_MASK)


def _wave(step: Expr, field: _Field) -> Load:
    return STATE[Row.WAVE, step * len(_Field) + field]


def _relax(target: Cpu) -> Expr:
    return effect("relax", 0, (), target.family.architecture.spin_hint)()


def _run_task(k: Builder, task: Expr, thread: Expr) -> None:
    step, first = k.variable("step", 0), k.variable("first", 0)
    with k.while_(task >= _wave(step, _Field.END)):
        k.store(first, _wave(step, _Field.END))
        k.store(step, 1, Op.ADD)
    scratch = STATE[Row.WAVE, _SCRATCH] + thread * STATE[Row.WAVE, _SCRATCH_STRIDE]
    k.run(_call_run(_wave(step, _Field.RUN), _wave(step, _Field.ARGUMENTS), task - first, scratch))


def _drain(k: Builder, thread: Expr) -> None:
    """Run tasks until none is left unclaimed."""
    done = k.variable("done", 0)
    for distance in k.serial(THREADS, "distance"):
        word = k.let("word", _range((thread + distance) % THREADS))
        latest = k.variable("latest", _load(word))
        with k.while_(_has_tasks(latest)):
            seen, own = k.let("seen", latest), distance.equals(0)
            claimed = select(own, seen + (1 << 32), seen - 1)
            k.store(latest, _compare_and_swap(word, seen, claimed))
            with k.when(latest.equals(seen)):
                _run_task(k, k.let("task", select(own, seen >> 32, claimed & _END_MASK)), thread)
                k.store(done, 1, Op.ADD)
                k.store(latest, _load(word))
    with k.when(done > 0):
        k.run(_add(_word(Row.UNFINISHED), -done))


def worker(target: Cpu) -> Kernel:
    """A worker's life: spin for a while, then sleep, until its range has tasks."""
    k = Builder()
    running = _load(_word(Row.STOP)).equals(0)
    idle = running & ~_has_tasks(_load(_range(WORKER)))
    with k.while_(running):
        spins = k.variable("spins", 0)
        with k.while_(idle & (spins < _SPINS)):
            k.run(_relax(target))
            k.store(spins, 1, Op.ADD)
        with k.when(spins.equals(_SPINS)):
            # The caller fills the ranges before it counts sleepers, and we count ourselves before we look.
            k.run(_lock(_word(Row.MUTEX)))
            k.run(_add(_word(Row.SLEEPERS), 1))
            with k.while_(idle):
                k.run(_wait(_word(Row.CONDITION), _word(Row.MUTEX)))
            k.run(_add(_word(Row.SLEEPERS), -1))
            k.run(_unlock(_word(Row.MUTEX)))
        _drain(k, WORKER)
    return k.kernel("worker", (STATE, THREADS, WORKER))


def member() -> Kernel:
    """What each of OpenMP's threads does in a wave."""
    k = Builder()
    _drain(k, k.let("thread", _call_thread_number(THREAD_NUMBER)))
    return k.kernel("member", (STATE, THREADS, THREAD_NUMBER))


def driver(target: Cpu) -> Kernel:
    return _driver(lambda k: _work_with_workers(k, target))


def team_driver() -> Kernel:
    def region(k: Builder) -> None:
        k.run(_call_parallel(PARALLEL, MEMBER, MEMBER_ARGUMENTS, THREADS))

    return _driver(region, PARALLEL, MEMBER, MEMBER_ARGUMENTS)


def _driver(finish_wave: Callable[[Builder], None], *parameters: Size) -> Kernel:
    """Run every step of a table, wave by wave."""
    k = Builder()
    k.store(STATE[Row.WAVE, _SCRATCH], SCRATCH)
    k.store(STATE[Row.WAVE, _SCRATCH_STRIDE], SCRATCH_STRIDE)
    size, total = k.variable("size", 0), k.variable("total", 0)
    for step in k.serial(STEP_COUNT, "step"):
        arguments = TABLE[step, TableColumn.ARGUMENTS]
        k.store(total, maximum(_call_tasks(TABLE[step, TableColumn.TASKS], arguments), 0), Op.ADD)
        for field, value in zip(_Field, (TABLE[step, TableColumn.RUN], arguments, total), strict=True):
            k.store(_wave(size, field), value)
        k.store(size, 1, Op.ADD)
        with k.when(TABLE[step, TableColumn.ENDS_WAVE].differs(0)):
            with k.when((total <= 1) | THREADS.equals(1)):
                for task in k.serial(total, "task"):
                    _run_task(k, task, lift(0))
            with k.otherwise():
                _deal(k, total)
                finish_wave(k)
            k.store(size, 0)
            k.store(total, 0)
    return k.kernel("driver", (STATE, THREADS, TABLE, STEP_COUNT, SCRATCH, SCRATCH_STRIDE, *parameters))


def _deal(k: Builder, total: Expr) -> None:
    k.store(STATE[Row.UNFINISHED, 0], total)
    for thread in k.serial(THREADS, "thread"):
        first, end = ((total * boundary + THREADS - 1) // THREADS for boundary in (thread, thread + 1))
        k.run(_exchange(_range(thread), first << 32 | end))


def _work_with_workers(k: Builder, target: Cpu) -> None:
    with k.when(_load(_word(Row.SLEEPERS)) > 0):
        k.run(_lock(_word(Row.MUTEX)))
        k.run(_wake_all(_word(Row.CONDITION)))
        k.run(_unlock(_word(Row.MUTEX)))
    _drain(k, lift(0))
    spins = k.variable("spins", 0)
    with k.while_(_load(_word(Row.UNFINISHED)) > 0):
        k.store(spins, 1, Op.ADD)
        with k.when(spins < _SPINS):
            k.run(_relax(target))
        with k.otherwise():  # Whoever has the last task may be waiting for this core.
            k.run(_yield())


def binder(is_indirect: bool) -> Kernel:
    """The first step of a repeated call. Each of its `moves` copies an address among the later steps' arguments.

    If it `is_indirect`, the addresses are those of NumPy's arrays, whose first field points at their data.
    """
    k, count = Builder(), Size("moves")
    addresses, arguments = (array(name, i64, Size(name)) for name in ("addresses", "arguments"))
    moves = array("moves", i64, count, 2)
    for move in k.serial(count, "move"):
        given = addresses[moves[move, 0]]
        k.store(arguments[moves[move, 1]], k.let("data", _load(given + object.__basicsize__)) if is_indirect else given)
    return k.kernel("binder", (addresses, moves, arguments, count, *addresses.shape, *arguments.shape))  # type: ignore[arg-type]
