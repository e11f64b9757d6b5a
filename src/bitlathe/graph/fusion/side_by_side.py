"""Horizontal fusion: small kernels that do not depend on each other, such as two norms, share one launch."""

from dataclasses import replace
from typing import Final

from bitlathe.graph.groups import Fused, Group, Grouped, SideBySide
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer
from bitlathe.ir.fingerprint import fingerprint

_MOST_MEMBERS: Final = 4  # A kernel has the registers of its greediest, and the arguments of them all.


def put_side_by_side(grouped: Grouped) -> Grouped:
    """Groups that have no template wait for others of their kind, until some group must follow one of them."""
    groups, waiting, touched, written = list[Group](), list[Group](), set[Buffer](), set[Buffer]()

    def release() -> None:
        groups.extend([SideBySide(tuple(waiting))] if len(waiting) > 1 else waiting)
        for each in (waiting, touched, written):
            each.clear()

    for group in grouped.groups:
        can_wait = isinstance(group, Compute | Fused)
        own = _touched(group) if can_wait or waiting else []
        if len(waiting) == _MOST_MEMBERS or not (written.isdisjoint(own) and touched.isdisjoint(group.writes)):
            release()
        (waiting if can_wait else groups).append(group)
        if can_wait:
            touched.update(own)
            written.update(group.writes)
    release()
    return replace(grouped, groups=groups)


def _touched(group: Group) -> list[Buffer]:
    return [each for each in fingerprint(group).parameters if isinstance(each, Buffer)]
