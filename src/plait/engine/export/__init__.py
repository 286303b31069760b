"""Writing a folder that stock `from_pretrained` loads, from an engine or from a checkpoint."""
