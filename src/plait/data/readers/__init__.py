"""Readers that stream rows from files, folders and hub data sets. docs/files.md says what they promise."""
