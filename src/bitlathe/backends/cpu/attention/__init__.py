"""The CPU's attention template."""
