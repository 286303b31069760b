"""2D, 2.5D and 3D tensor parallel: weights and activations both lie in blocks on a grid of ranks."""
