"""The `info` command."""

from importlib.metadata import version

from bitlathe.errors import BitlatheError
from bitlathe.formats.names import KNOWN_NAMES
from bitlathe.runtime.cache import cache_folder, cache_limit, cache_usage
from bitlathe.runtime.pool import thread_count
from bitlathe.targets.host import CPUS, EMULATE, describe_target, host, runnable_targets
from bitlathe.targets.nvidia import GPUS


def info() -> None:
    """Show what Bitlathe knows of this machine."""
    target, family = host(), host().family
    facts = {
        "version": f"{version('bitlathe')}, with llvmlite {version('llvmlite')}",
        "target": f"{target.name} ({family.name}: {family.registers} registers of {8 * family.vector_bytes} bits)",
        "instructions": ", ".join(dict.fromkeys(each.name for each in target.instructions)),
        "caches": ", ".join(f"{level.name} {level.capacity >> 10} KiB" for level in target.levels if level.capacity),
        "threads": thread_count(None),
        "other targets": ", ".join(name for name in runnable_targets() if name != target.name),
        "GPU": _gpu(),
        "emulated": f"{EMULATE}NAME, for {', '.join(n for n in (*CPUS, *GPUS) if n not in runnable_targets())}",
        "formats": KNOWN_NAMES,
        "disk cache": f"{cache_folder()} ({cache_usage() / 1e9:.2f} of {cache_limit() / 1e9:g} GB)",
    }
    for name, value in facts.items():
        print(f"{name + ':':<15}{value}")


def _gpu() -> str:
    try:
        gpu = describe_target("cuda")
    except BitlatheError as error:
        return f"none: {str(error).partition('. ')[0]}"
    return f"cuda ({gpu.name}: {gpu.copies(0)} multiprocessors)"
