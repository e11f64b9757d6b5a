"""Give each attention its kernels. A decoding token's is shared among cores, a segment of its context to a task."""

from dataclasses import replace

from bitlathe.backends.cpu.attention.dense import DenseKernel
from bitlathe.backends.cpu.attention.merge import Merge
from bitlathe.backends.cpu.attention.paged import PagedKernel, Split
from bitlathe.graph.attention import Batch, DenseAttention, PagedAttention
from bitlathe.graph.groups import Group, Grouped


def with_attention_kernels(grouped: Grouped) -> Grouped:
    """Sharing changes no bits, since one task would merge the same segments in the same order."""
    groups, temporaries = list[Group](), set(grouped.temporaries)
    splits: dict[tuple[Batch, int | None, int], Split] = {}  # Layers share them.
    for group in grouped.groups:
        if not isinstance(group, PagedAttention):
            groups.append(DenseKernel(group) if isinstance(group, DenseAttention) else group)
            continue
        if (key := (group.batch, group.window, group.keys.slots)) not in splits:
            splits[key] = Split(*key)
            groups.append(splits[key].counting())
        split, records = splits[key], splits[key].records(*group.output.shape[1:])
        groups += [PagedKernel(group, split, records), Merge(split, records, group.output)]
        temporaries |= {split.total, records}
    return replace(grouped, groups=groups, temporaries=temporaries)
