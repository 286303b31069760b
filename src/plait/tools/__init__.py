"""Commands that work around a run, and start none."""
