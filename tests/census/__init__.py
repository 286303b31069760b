"""`plait check` on every causal and image-text model type of transformers. `make census` runs it."""
