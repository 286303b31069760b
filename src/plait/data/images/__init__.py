"""Images in rows: reading them, running the model's processor on them, and their place in a batch."""
