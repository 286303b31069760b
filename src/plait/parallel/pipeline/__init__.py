"""Pipeline parallel: each stage runs the model's own forward, with the other stages' blocks left out."""
