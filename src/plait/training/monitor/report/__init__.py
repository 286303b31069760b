"""`plait report` draws runs on one HTML page, which loads nothing and runs no script. None of this imports torch."""
