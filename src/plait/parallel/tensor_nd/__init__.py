"""2D, 2.5D and 3D tensor parallel, in which weights and activations are both sharded over a mesh of ranks."""
