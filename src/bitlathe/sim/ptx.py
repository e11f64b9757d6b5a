"""An emulator for PTX, which runs a kernel's text on the CPU and faults where a GPU's behaviour is undefined."""

from bitlathe.emulator.counters import Counters, LineCounters
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.grid import launch
from bitlathe.emulator.memory import Memory
from bitlathe.emulator.module import Module, parse
from bitlathe.emulator.tensor_maps import tensor_map

__all__ = ["Counters", "EmulationError", "Fault", "LineCounters", "Memory", "Module", "launch", "parse", "tensor_map"]
