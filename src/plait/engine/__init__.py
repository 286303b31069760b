"""Building a model under a layout, and stepping it."""
