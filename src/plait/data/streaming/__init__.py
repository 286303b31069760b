"""`data.streaming`: rows are read, shuffled, tokenized and mixed while the run trains on them."""
