"""From values to codes: the choice of scales, and rounding with or without error feedback."""
