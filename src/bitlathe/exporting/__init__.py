"""Compiled code for machines that have no Python: an object file, a C header and a file of weights."""
