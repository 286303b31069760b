"""Keeping master weights, their gradients and the optimizer's state in the host's memory."""
