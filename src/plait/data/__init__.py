"""From files to rows to tokens to micro-batches."""
