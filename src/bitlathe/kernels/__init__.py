"""The templates, and the rules for everything else."""
