"""What a run optimises. Each objective is one file on the public engine, and knows nothing of layouts."""
