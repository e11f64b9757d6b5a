"""The order in which to run threads that have diverged, so that they meet again as soon as they can."""

from collections.abc import Callable, Mapping, Sequence


def ranks(successors: Sequence[Sequence[int]]) -> list[int]:
    """A rank for each instruction: after all that lead to it, back edges aside, and a loop before what follows it.

    The order of the text will not do, for LLVM moves unlikely blocks to the end.
    """
    loops = _loops(successors)
    # What a depth-first search visits first, it ranks last. So visit the exits of a loop first.
    order = _postorder(lambda node: sorted(successors[node], key=lambda to: (len(loops[node] & loops[to]), -to)))
    rank = [0] * len(successors)
    for position, node in enumerate(reversed(order)):
        rank[node] = position
    return rank


def _postorder(successors: Callable[[int], Sequence[int]]) -> list[int]:
    order, seen, stack = [], {0}, [(0, iter(successors(0)))]
    while stack:
        node = next((node for node in stack[-1][1] if node not in seen), None)
        if node is None:
            order.append(stack.pop()[0])
        else:
            seen.add(node)
            stack.append((node, iter(successors(node))))
    return order


def _loops(successors: Sequence[Sequence[int]]) -> Mapping[int, set[int]]:
    """For each instruction that can be reached, the heads of the loops that it is in."""
    finished = {node: time for time, node in enumerate(_postorder(successors.__getitem__))}
    predecessors: dict[int, list[int]] = {node: [] for node in finished}
    for node in finished:
        for successor in successors[node]:
            predecessors[successor].append(node)
    loops: dict[int, set[int]] = {node: set() for node in finished}
    for head, sources in predecessors.items():
        pending = [source for source in sources if finished[source] <= finished[head]]
        if pending:
            loops[head].add(head)
        while pending:
            if head not in loops[node := pending.pop()]:
                loops[node].add(head)
                pending += predecessors[node]
    return loops
