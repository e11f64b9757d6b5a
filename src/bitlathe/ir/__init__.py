"""The kernel IR: expressions, statements, layouts and tiles, and the tools that read them."""
