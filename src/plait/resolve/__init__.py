"""What is decided about a model and a layout before any weights load."""
