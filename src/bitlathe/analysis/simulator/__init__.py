"""Replays a scheduled nest through a scratchpad or a cache, to check the models of traffic."""
