"""What is done to each module, and where each number of each parameter lives."""
