"""Rewrites of loops, and the policy that chooses among tilings. It never runs a candidate."""
