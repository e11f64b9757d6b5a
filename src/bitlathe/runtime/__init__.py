"""Loading code, the disk cache and threads."""
