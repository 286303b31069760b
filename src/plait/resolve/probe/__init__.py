"""Proving each guess about a model on a tiny copy of it."""
