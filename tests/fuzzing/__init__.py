"""Random graphs, formats, shapes and targets, compiled and compared with the interpreter. See `__main__.py`."""
