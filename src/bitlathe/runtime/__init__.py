"""Compiled programs, and what runs them: the loader, the disk cache, threads and GPUs."""
