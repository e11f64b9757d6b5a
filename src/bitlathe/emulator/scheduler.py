"""Runs one block. All the threads that are at the same instruction run it together."""

from bitlathe.emulator.block import Block
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.module import DecodedInstruction, DecodedKernel


class Scheduler:
    def __init__(self, kernel: DecodedKernel, block: Block, step_limit: int) -> None:
        self.block = block
        self._kernel = kernel
        self._step_limit, self._steps = step_limit, 0
        self._joins = {jump for instruction in kernel.code for jump in instruction.jumps}
        # Threads, by the index of an instruction:
        self._ready = {0: block.live}  # about to run it;
        self._gathering: dict[int, Lanes] = {}  # waiting for the rest of their warp to reach it;
        self._stopped: dict[int, Lanes] = {}  # having run it, and held at a barrier or spinning.

    def advance(self) -> None:
        """Run until the block ends, or until another look by its waiting threads shows them nothing new."""
        block, progress = self.block, None
        while block.live and progress != block.progress:
            progress = block.progress
            block.spinning -= block.spinning
            while self._gathering:  # Those that they wait for may have exited.
                _add(self._ready, *self._gathering.popitem())
            while self._ready or self._wake():
                index = min(self._ready, key=self._kernel.ranks.__getitem__)
                self._run(index, self._ready.pop(index))

    def deadlock(self) -> EmulationError:
        code = self._kernel.code
        stuck = [*self._gathering.items(), *self._stopped.items()]
        places = [
            f"{lanes.count} from thread {lanes.first} at line {code[index].line}"
            + (" for the rest of their warp or warp group" if index in self._gathering else "")
            for index, lanes in stuck
        ]
        states = [f" The mbarrier at {address:#x} is {state}." for address, state in self.block.mbarriers.items()]
        error = EmulationError(Fault.DEADLOCK, f"all threads wait: {'; '.join(places)}.{''.join(states)}")
        self._locate(error, *stuck[0])
        return error

    def _wake(self) -> bool:
        block, stopped, self._stopped = self.block, self._stopped, {}
        for index, lanes in stopped.items():
            waiting = lanes & (block.barriers.held | block.spinning)
            _add(self._stopped, index, waiting)
            _add(self._ready, index + 1, (lanes - waiting) & block.live)
        return bool(self._ready)

    def _run(self, index: int, lanes: Lanes) -> None:
        """Run threads until they branch, stop, or come to a place where others may join them."""
        block, code, ready, counters = self.block, self._kernel.code, self._ready, self.block.counters
        start = index
        try:
            while lanes:
                instruction = code[index]
                active = lanes if instruction.guard is None else lanes.where(instruction.guard(block.registers))
                if instruction.gather is not None:
                    active |= self._gathering.pop(index, active)
                    early = active - instruction.gather(block, active)
                    _add(self._gathering, index, early)
                    lanes, active = (lanes | active) - early, active - early
                line = counters[instruction.line]
                line.instructions += lanes.warp_count
                line.threads += active.count
                if instruction.jumps:
                    self._count_steps(index - start + 1)
                    self._jump(instruction, active)
                    _add(ready, index + 1, lanes - active)
                    return
                if active.count and (stopped := instruction.run(block, active)):
                    _add(self._stopped, index, stopped)
                    lanes -= stopped
                index += 1
                if ready and (index in ready or index in self._joins):
                    _add(ready, index, lanes)
                    return
        except EmulationError as error:
            self._locate(error, index, active or lanes)
            raise

    def _jump(self, instruction: DecodedInstruction, lanes: Lanes) -> None:
        choose = instruction.choose_jump
        for choice, part in lanes.split(choose(self.block.registers)) if choose else [(0, lanes)]:
            if choice >= len(instruction.jumps):
                raise EmulationError(Fault.OUT_OF_BOUNDS, f"the table has no target {choice}.", part.first)
            _add(self._ready, instruction.jumps[choice], part)

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._step_limit:
            detail = f"the block is still looping after {self._step_limit:,} steps. If it does end, raise step_limit."
            raise EmulationError(Fault.DEADLOCK, detail)

    def _locate(self, error: EmulationError, index: int, lanes: Lanes) -> None:
        instruction = self._kernel.code[index]
        error.locate(instruction.line, instruction.text)
        error.block = self.block.index
        if error.thread is None:
            error.thread = lanes.first


def _add(places: dict[int, Lanes], index: int, lanes: Lanes) -> None:
    if lanes:
        places[index] = places[index] | lanes if index in places else lanes
