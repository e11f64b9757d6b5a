"""The back end for each kind of target."""

from functools import lru_cache

from bitlathe.errors import TargetError
from bitlathe.graph.backend import Backend
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.target import Target


@lru_cache(maxsize=64)
def backend_for(target: Target) -> Backend:
    """Each is imported when it is first needed, so that a CPU's programs start without the GPU's templates."""
    if isinstance(target, Cpu):
        from bitlathe.backends.cpu.backend import CpuBackend

        return CpuBackend(target)
    if isinstance(target, Gpu):
        from bitlathe.backends.gpu.backend import GpuBackend

        return GpuBackend(target)
    raise TargetError(
        f"no code is generated for {target.name}: it is only scheduled and simulated. Use a CPU or a GPU."
    )


def has_backend(target: Target) -> bool:
    """Whether code is generated for a target. A machine that a user describes is only scheduled and simulated."""
    return isinstance(target, Cpu | Gpu)
