"""Training state on disk, as logical tensors under their stock names. It knows no layout."""
