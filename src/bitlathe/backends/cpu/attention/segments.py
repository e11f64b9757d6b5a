"""Share a decoding token's attention among cores, a segment of its context to a task."""

from dataclasses import replace

from bitlathe.backends.cpu.attention.merge import Merge
from bitlathe.backends.cpu.attention.paged import Batch, PagedAttention, Split
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.graph.fusion.groups import Group, Grouped
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


def spread_segments(grouped: Grouped, target: Cpu | Gpu) -> Grouped:
    """That changes no bits, since one task would merge the same segments in the same order. A GPU has its own way."""
    if isinstance(target, Gpu):
        return grouped
    groups, temporaries = list[Group](), set(grouped.temporaries)
    splits: dict[tuple[Batch, int | None, int], Split] = {}  # Layers share them.
    for group in grouped.groups:
        if not isinstance(group, PagedAttention):
            groups.append(group)
            continue
        if (key := (group.batch, group.window, group.keys.slots)) not in splits:
            splits[key] = Split.of(*key)
            groups.append(ByRule(splits[key].counting()))
        split, records = splits[key], splits[key].records(*group.output.shape[1:])
        groups += [replace(group, split=split, records=records), Merge(split, records, group.output)]
        temporaries |= {split.total, records}
    return replace(grouped, groups=groups, temporaries=temporaries)
