"""`plait check` trains a tiny model under a layout, and compares it with the stock tiny model in one process."""
