"""Number formats as data, and their reference codecs."""
