"""Rollouts and rewards for on-policy training."""
