"""Training state on disk, as logical tensors under their Hugging Face names, so that it loads on any layout."""
