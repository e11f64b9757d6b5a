"""The templates and the rules for GPUs. They take the same groups as those for CPUs do."""
