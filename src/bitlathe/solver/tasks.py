"""How much work makes a task."""

from bitlathe.targets.target import Target


def iterations_per_task(elements_per_iteration: float, target: Target) -> int:
    """Work on less than a first-level cache of f32 values is over before another core could fetch them."""
    return max(1, int(target.l1.capacity / 4 / max(elements_per_iteration, 1)))
