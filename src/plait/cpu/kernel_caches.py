"""A limit on the caches of oneDNN's kernels, which would grow for as long as micro-batches come in new shapes."""

import os

_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


def limit_kernel_caches() -> None:
    """oneDNN and torch would each keep code for 1,024 shapes. They read these variables at their first product."""
    for name in _VARIABLES:
        os.environ.setdefault(name, "32")
