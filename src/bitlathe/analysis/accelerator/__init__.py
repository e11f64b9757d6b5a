"""Schedules for machines of scratchpads, which are simulated and not run."""
