"""Converts LlamaFactory's configs."""
