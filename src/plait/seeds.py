"""Randomness that follows from a key, whatever was drawn before and on whichever rank."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def fork(name: str, rank: int | None, device: torch.device) -> None:
    """From here on draw numbers of `rank`'s own, or with `None` the same as every rank that has come the same way.

    The upper half of a seed is common to those ranks, and torch's generator is the only state, so recompute
    replays a fork along with the rest.
    """
    common = derive(torch.initial_seed() >> 32, name) >> 32
    _seed(common << 32 | derive(common, str(rank)) >> 31, device.type == "cuda")


def _seed(seed: int, on_gpu: bool) -> None:
    torch.default_generator.manual_seed(seed)
    if on_gpu:
        torch.cuda.manual_seed(seed)


@contextmanager
def keyed(*key: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators from `key`, and give the caller's own random state back afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        _seed(derive(*key), bool(gpus))
        yield
