"""Tensor parallel on plain local shards: each rank runs the model's own code on fewer heads and narrower layers."""
