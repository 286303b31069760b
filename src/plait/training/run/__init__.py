"""A run's folder, its checkpoints, and how it stops and resumes."""
