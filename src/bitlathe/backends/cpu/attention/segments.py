"""A decoding token's attention is shared among cores, a segment of its context to a task, and then merged."""

from dataclasses import dataclass, replace
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.backends.cpu.attention.dense import DenseKernel
from bitlathe.backends.cpu.attention.paged import PagedKernel, Split
from bitlathe.backends.cpu.attention.template import absorb, columns, record_in
from bitlathe.backends.cpu.summary import Summary
from bitlathe.graph.dense_attention import DenseAttention
from bitlathe.graph.groups import Group, Grouped
from bitlathe.graph.paged_attention import Batch, PagedAttention
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, lift, select, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32
from bitlathe.schedule.loop_tasks import Body, rule_candidates
from bitlathe.targets.cpu import Cpu

_VECTOR_CYCLES: Final = 4  # With its share of the segment's two exponentials.


@dataclass(frozen=True, slots=True)
class Merge(Composite):
    """The kernel that finishes the tokens whose segments went to several tasks."""

    split: Split
    records: Buffer
    attention: PagedAttention

    name = "attention's segments"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.attention.writes

    def build(self, target: Cpu) -> Kernel:
        k, split, (_, sequences, heads, length) = Builder(), self.split, self.records.shape
        size = self.attention.heads.value_size
        for task in k.parallel(select(split.total[()] > 0, heads * sequences, 0)):
            head, sequence = k.let("head", task // sequences), k.let("sequence", task % sequences)
            extra = k.let("extra", split.extra(sequence))
            with k.when(extra > 0):
                whole = record_in(k.scratch("merged", f32, static(length)), size)
                for index in k.serial(extra + 1, "segment"):
                    part = record_in(self.records, size, index, sequence, head)
                    absorb(k, whole, part, index.equals(0), size, target)
                token = k.let("token", split.batch.starts[sequence])
                whole.finish(k, self.attention, token, head, columns(k, size, target))
        return k.kernel("merge")

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        """For one sequence. Unless that is split there is nothing to do, and a single element stands for that."""
        tokens, heads, size = (at_sizes(extent, sizes) for extent in self.attention.shape)
        extra = static(self.split.extra_at(lift(sizes.get("context", 1)))) if tokens == 1 else 0
        head, segment, element = identity(3)
        accesses = Access("output", (head, element), 32, writes=True), Access("sums", (head, segment, element), 32)
        nest = Nest(("head", "segment", "element"), (heads, extra + 1, size) if extra else (1, 1, 1), accesses)
        chosen = rule_candidates(nest, Body((1,), _VECTOR_CYCLES / target.lanes), 0, 1, False)
        return Summary(
            "merge", target.fma, "f32 read in place", {"task": {"head": 1}}, chosen, nest, 3 * nest.iterations
        )


def with_attention_kernels(grouped: Grouped) -> Grouped:
    """Give each attention its kernels. Sharing changes no bits, since one task would merge in the same order."""
    groups, temporaries = list[Group](), set(grouped.temporaries)
    splits: dict[tuple[Batch, int | None, int], Split] = {}  # Layers share them.
    for group in grouped.groups:
        if not isinstance(group, PagedAttention):
            groups.append(DenseKernel(group) if isinstance(group, DenseAttention) else group)
            continue
        if (key := (group.batch, group.window, group.keys.slots)) not in splits:
            splits[key] = Split(*key)
            groups.append(splits[key].counting())
        split, records = splits[key], splits[key].records(*group.shape[1:])
        groups += [PagedKernel(group, split, records), Merge(split, records, group)]
        temporaries |= {split.total, records}
    return replace(grouped, groups=groups, temporaries=temporaries)
