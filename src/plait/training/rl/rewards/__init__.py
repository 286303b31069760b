"""Scores completions: with built-in rewards, users' functions and classifiers."""
