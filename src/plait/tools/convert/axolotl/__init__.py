"""Converts Axolotl's configs, with the keys and defaults of its version 0.18."""
