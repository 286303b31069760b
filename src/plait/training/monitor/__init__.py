"""What a run shows of itself: its metrics, loggers, profiler and report."""
