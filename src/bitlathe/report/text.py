"""Findings for a terminal, and the spelling of figures that the page shares."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from bitlathe.analysis.findings import KernelFindings
from bitlathe.backends.registry import backend_for, has_backend
from bitlathe.report.findings import Choice, Fallback, Findings
from bitlathe.targets.target import Target


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= base
    return f"{value:.3g} {units[-1]}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "us", "ms", "s"))


def rate(operations_per_second: float) -> str:
    return _scaled(operations_per_second, 1000, ("OP/s", "kOP/s", "MOP/s", "GOP/s", "TOP/s"))


def sides(tile: Mapping[str, int]) -> str:
    return ", ".join(f"{loop}={side}" for loop, side in tile.items()) or "one element"


def machine_line(target: Target) -> str:
    memories = ", ".join(f"{level.name} {size(target.capacity(i))}" for i, level in enumerate(target.levels[:-1]))
    return (
        f"{backend_for(target).description}; {memories}"
        if has_backend(target)
        else f"{memories}; scheduled and simulated, not run"
    )


def facts(kernel: KernelFindings) -> dict[str, str]:
    """A kernel's findings other than its traffic, by label."""
    seconds = kernel.predicted_seconds
    labelled = {
        "loops": sides(kernel.loops),
        "instruction": kernel.instruction,
        "decoder": kernel.decoder,
        **{f"tile, {name}": sides(tile) for name, tile in kernel.tiles.items()},
        **kernel.choices,
        "exponent": kernel.exponent and f"{kernel.exponent:.4g}",
        "predicted": seconds and duration(seconds) + f", {rate(kernel.operations / seconds)}" * bool(kernel.operations),
    }
    return {label: text for label, text in labelled.items() if isinstance(text, str)}


def traffic_table(kernel: KernelFindings) -> list[list[str]]:
    rows = [["into", "traffic", "lower bound", "ratio", "simulated", "because"]]
    for level in kernel.levels:
        name = f"{level.name}, each of {level.copies}" if level.copies > 1 else level.name
        figures = size(level.traffic_bytes), size(level.lower_bound_bytes), f"{level.ratio:.2f}x"
        rows.append([name, *figures, size(level.simulated_bytes) if level.simulated_bytes else "", level.argument])
    return rows if any(row[4] for row in rows[1:]) else [row[:4] + row[5:] for row in rows]


def grouping(choice: Choice) -> str:
    return " | ".join(
        f"{' + '.join(group.operators)} [{sides(group.tile) if group.tile else 'whole'}]"
        if len(group.operators) > 1
        else group.operators[0]
        for group in choice.groups
    )


def fallback_line(fallbacks: Sequence[Fallback]) -> str:
    return "Fallbacks, which run in PyTorch and are in no figure below" if fallbacks else "No fallbacks"


def as_text(findings: Findings) -> str:
    return "\n".join("".join(c if c.isprintable() else " " for c in line).rstrip() for line in _lines(findings))


def _lines(findings: Findings) -> Iterator[str]:
    yield findings.subject + f"   ({sides(findings.sizes)})" * bool(findings.sizes)
    yield f"{findings.target}: {findings.machine}"
    if findings.fallbacks is not None:
        yield from ("", fallback_line(findings.fallbacks))
        yield from _aligned([[each.operator, str(each.uses), each.reason] for each in findings.fallbacks])
    for kernel in findings.kernels:
        yield ""
        yield f"{kernel.name}: {kernel.kind}" + f", {kernel.calls} calls" * (kernel.calls > 1)
        yield from _aligned([*map(list, facts(kernel).items())])
        yield from _aligned(traffic_table(kernel))
    if findings.predicted_seconds and sum(kernel.calls for kernel in findings.kernels) > 1:
        yield from ("", f"Predicted in all: {duration(findings.predicted_seconds)}")
    if findings.fusion.choices:
        yield from ("", "Operators that would share tiles, by modelled traffic")
        rows = [[c.level, size(c.traffic_bytes), size(c.unfused_bytes), grouping(c)] for c in findings.fusion.choices]
        yield from _aligned([["within", "traffic", "if apart", "groups"], *rows])
    yield from ("", *textwrap.wrap(findings.scope, 118))


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
