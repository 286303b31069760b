"""One module for each way of spreading or saving work."""
