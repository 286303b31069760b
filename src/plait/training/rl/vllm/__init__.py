"""Sampling from a vLLM server, which gets the policy's weights after each update."""
