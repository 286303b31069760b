"""Estimating a layout's memory without running it."""
