"""PyTorch's devices as our targets, and the stream on which to run there."""

import torch

from bitlathe.frontends.array_libraries import TORCH
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.host import find_target
from bitlathe.targets.nvidia import Gpu


def target_for(device: torch.device, name: str | None = None) -> Cpu | Gpu:
    return find_target(name, device.index if device.type == "cuda" else None)


def current_stream(device: torch.device) -> int:
    return TORCH.stream(device.index) if device.type == "cuda" else 0
