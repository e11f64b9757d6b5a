"""From a format and a target: the packed layout and its decoder."""
