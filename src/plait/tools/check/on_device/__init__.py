"""`plait check --on-device` runs a wider tiny model on the real ranks, in the run's precision and fast paths."""
