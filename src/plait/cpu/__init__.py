"""Code that serves only the CPU: its allocator, threads, collectives and kernels."""
