"""What the pipeline makes of a graph."""

from bitlathe.backends.cpu.templates import template_of
from bitlathe.backends.registry import backend_for
from bitlathe.graph.pipeline import Lowering, lower
from bitlathe.targets.host import describe_target


def plan_for(graph, target=None, **given):
    return lower(graph, backend_for(describe_target(target)), Lowering(**given))


def groups_of(graph, target=None, **given):
    return plan_for(graph, target, **given).steps


def kernel_for(group, cpu):
    return template_of(group).build(cpu)


def packing_of(shape, format, target):
    return backend_for(target).packing(shape, format)
