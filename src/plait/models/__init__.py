"""Opening a stock model, finding its parts and reading slices of its weights."""
