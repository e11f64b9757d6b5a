"""The CPU's contraction template."""
