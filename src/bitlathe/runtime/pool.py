"""Starting, using and stopping the native threads."""

import atexit
import ctypes
import os
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Final

import numpy as np

from bitlathe.errors import BitlatheError
from bitlathe.ir.expr import round_up
from bitlathe.runtime import pool_kernels
from bitlathe.runtime.loader import NativeKernel, RunEntry, load_kernel
from bitlathe.runtime.memory import ALIGNMENT, address, allocate
from bitlathe.runtime.pool_kernels import ROW_WORDS, Row
from bitlathe.targets.host import host

MOST_THREADS: Final = 1024
_libc: Final = ctypes.CDLL(None)
getenv: Final = ctypes.PyDLL(None).getenv  # Every call asks, and `os.environ` takes four times as long.
getenv.restype = ctypes.c_char_p


def thread_count(requested: int | None) -> int:
    """What was asked for, else BITLATHE_THREADS, else every core that this process may use."""
    if requested is not None:
        return _checked_count("threads", requested)
    return _default_count(getenv(b"BITLATHE_THREADS"))


@cache
def _default_count(setting: bytes | None) -> int:
    text = os.fsdecode(setting or b"").strip()
    return _checked_count("BITLATHE_THREADS", int(text) if text.isdecimal() else text) if text else host().cores


def _checked_count(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value <= MOST_THREADS:
        raise BitlatheError(f"{name} is {value!r}. Use a whole number from 1 to {MOST_THREADS}.")
    return int(value)


@dataclass(frozen=True, slots=True)
class OpenMp:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`, in a runtime that another library has loaded."""

    parallel: int
    thread_number: int


lender: Final = ContextVar[OpenMp | None]("lender", default=None)  # While it is set, programs run on its threads.


class _Arguments(ctypes.Structure):
    """The arguments of a driver kernel. Only `team_driver` reads the last three."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "state",
            "threads",
            "table",
            "steps",
            "scratch",
            "stride",
            "parallel",
            "member",
            "member_arguments",
        )
    )


class _Driven:
    """Runs one program at a time."""

    def __init__(self, threads: int, driver: NativeKernel) -> None:
        self._threads, self._driver, self._entry = threads, driver, RunEntry(driver.run)
        self._lock = threading.Lock()
        self._state = allocate((Row.RANGES + threads, ROW_WORDS), np.int64)
        self._scratch = allocate((threads, 0), np.uint8)
        self._arguments = _Arguments(state=address(self._state), threads=threads)
        self._arguments_at = ctypes.addressof(self._arguments)

    def run(self, table: int, steps: int, scratch_bytes: int) -> None:
        """Run the table at that address in one native call, during which other Python threads run."""
        with self._lock:
            arguments = self._arguments
            if arguments.stride < scratch_bytes:
                arguments.stride = 0  # In case this is interrupted.
                self._scratch = allocate((self._threads, round_up(scratch_bytes, ALIGNMENT)), np.uint8, huge_pages=True)
                arguments.scratch, arguments.stride = address(self._scratch), self._scratch.shape[1]
            arguments.table, arguments.steps = table, steps
            self._entry(self._arguments_at, 0, None)


class Team(_Driven):
    """Runs programs on the threads of another library's OpenMP runtime."""

    def __init__(self, threads: int, runtime: OpenMp) -> None:
        super().__init__(threads, load_kernel("team driver", pool_kernels.team_driver, host()))
        self._member_arguments = np.array((address(self._state), threads, runtime.thread_number), np.int64)
        self._member = load_kernel("member", pool_kernels.member, host())
        self._arguments.parallel, self._arguments.member = runtime.parallel, self._member.run
        self._arguments.member_arguments = address(self._member_arguments)


class Pool(_Driven):
    """The calling thread and `threads - 1` workers of our own."""

    def __init__(self, threads: int) -> None:
        target = host()
        super().__init__(threads, load_kernel("driver", partial(pool_kernels.driver, target), target))
        _libc.pthread_mutex_init(self._row(Row.MUTEX), None)
        _libc.pthread_cond_init(self._row(Row.CONDITION), None)

        self._workers: list[ctypes.c_void_p] = []
        self._worker_arguments = np.array([(address(self._state), threads, n) for n in range(1, threads)], np.int64)
        self._worker = load_kernel("worker", partial(pool_kernels.worker, target), target)

    def start(self) -> None:
        """Start the workers. The other threads take over the range of any that is late, or that the system refuses."""
        # A thread's entry gets only the first of a kernel's three arguments; the worker reads no other.
        entry = ctypes.c_void_p(self._worker.run)
        for arguments in self._worker_arguments:
            handle, argument = ctypes.c_void_p(), ctypes.c_void_p(address(arguments))
            if _libc.pthread_create(ctypes.byref(handle), None, entry, argument) == 0:
                self._workers.append(handle)

    def stop(self) -> None:
        with self._lock:
            _libc.pthread_mutex_lock(self._row(Row.MUTEX))
            self._state[Row.STOP, 0] = 1
            _libc.pthread_cond_broadcast(self._row(Row.CONDITION))
            _libc.pthread_mutex_unlock(self._row(Row.MUTEX))
            while self._workers:
                _libc.pthread_join(self._workers.pop(), None)

    def _row(self, row: Row) -> ctypes.c_void_p:
        return ctypes.c_void_p(address(self._state[row]))


_pools: dict[int, Pool] = {}
_team: Final = cache(Team)


def shared_pool(threads: int) -> Pool | Team:
    if runtime := lender.get():
        return _team(threads, runtime)
    if pool := _pools.get(threads):
        return pool
    pool = Pool(threads)
    if _pools.setdefault(threads, pool) is pool:  # Workers start only once their memory is sure to be kept.
        pool.start()
    return _pools[threads]


@atexit.register
def _stop_all() -> None:
    """Workers must be gone before the interpreter frees their code and their state."""
    for pool in list(_pools.values()):
        pool.stop()


os.register_at_fork(after_in_child=_pools.clear)  # A child has none of the workers.
os.register_at_fork(after_in_child=_team.cache_clear)  # Nor whoever held a lock.
