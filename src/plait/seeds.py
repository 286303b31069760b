"""Random streams that follow from a key alone, whatever was drawn before and on whichever rank."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*key: int | str) -> int:
    """Hash a key to a seed of 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def fork(name: str, rank: int | None, device: torch.device) -> None:
    """Reseed torch's generators with a stream of `rank`'s own, or with `None` one that all tensor ranks share.

    This does the job of Megatron's RNG tracker. The upper half of the seed stays common to those ranks, and torch's
    generator is the only state, so activation checkpointing replays a fork along with the rest.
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
