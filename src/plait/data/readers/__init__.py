"""From whatever a user names as data to a stream of raw rows."""
