"""Operators, each defined by its mathematics."""
