"""Training from a recipe: `api` has the entry points, and `trainer` the loop."""
