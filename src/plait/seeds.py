"""Randomness that follows from a key, whatever was drawn before and on whichever rank."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


@contextmanager
def keyed(*key: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators from `key`, and give the caller's own random state back afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(derive(*key))
        if gpus:
            torch.cuda.manual_seed(derive(*key))
        yield
