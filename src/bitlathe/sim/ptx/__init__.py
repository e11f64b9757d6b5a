"""An emulator for PTX, which runs a kernel's text on the CPU and faults where a GPU's behaviour is undefined."""

from bitlathe.sim.ptx.counters import Counters, LineCounters
from bitlathe.sim.ptx.faults import EmulationError, Fault
from bitlathe.sim.ptx.grid import launch
from bitlathe.sim.ptx.memory import Memory
from bitlathe.sim.ptx.module import Module, parse
from bitlathe.sim.ptx.tensor_maps import tensor_map

__all__ = ["Counters", "EmulationError", "Fault", "LineCounters", "Memory", "Module", "launch", "parse", "tensor_map"]
