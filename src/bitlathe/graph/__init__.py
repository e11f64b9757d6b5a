"""Operators, graph passes and the function that compiles a graph."""
