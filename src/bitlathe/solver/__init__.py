"""Chooses schedules from a cost model. It never runs a candidate."""
