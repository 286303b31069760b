"""The plait command. It parses arguments and prints."""
