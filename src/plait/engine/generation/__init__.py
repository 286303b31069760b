"""Generating from a sharded model. One rank of each model replica picks tokens, and all run its forward passes."""
