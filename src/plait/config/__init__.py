"""Settings as plain data, and reading them from files. Nothing here imports torch."""
