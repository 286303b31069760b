"""Advisory locks on files."""
