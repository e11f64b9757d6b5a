"""What differs between kinds of target: their passes, templates, cost models and programs."""
