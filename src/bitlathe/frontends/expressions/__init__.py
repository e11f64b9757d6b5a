"""Index expressions as text, for `explain` and `export`."""
