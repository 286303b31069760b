"""Context parallel: each rank holds a shard of every sequence's tokens."""
