"""Rewrites of a graph that every back end wants."""
