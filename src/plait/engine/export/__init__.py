"""Writing a folder that `from_pretrained` loads, from an engine or from a checkpoint."""
