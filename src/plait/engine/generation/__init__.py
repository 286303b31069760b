"""Generating from a sharded model. One rank of each model searches, and all of its ranks run what that one asks."""
