"""Sending a run's metrics to the dashboards that `output.loggers` names."""
